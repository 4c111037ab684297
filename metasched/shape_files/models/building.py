"""Gets a model's layers from transformers, in a process of its own where this one hides PyTorch."""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

from metasched.errors import InputError
from metasched.shape_files.models.layers import Model

INSTALL = "install the transformers extra: pip install '.[transformers]'"


def built_model(config: Mapping[str, Any], why: str) -> Model:
    """`why` is what keeps the config from being read without transformers."""
    if find_spec("transformers") is None:
        raise InputError(f"{why}; {INSTALL}")
    outcome = _outcome(config) if find_spec("torch") else _outcome_of_a_child(config)
    if isinstance(outcome, str):
        raise InputError(outcome)
    return outcome


def _outcome(config: Mapping[str, Any]) -> Model | str:
    try:
        from huggingface_hub import constants

        from metasched.shape_files.models.meta_device import read_model
    except ImportError as error:
        return f"transformers cannot be used ({error}); {INSTALL}"
    # Some of transformers' modules look for kernels on the hub as soon as they are imported.
    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        return read_model(config)
    except InputError as error:
        return str(error)
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def _outcome_of_a_child(config: Mapping[str, Any]) -> Model | str:
    # -P keeps the current folder, which may be a model's own, off the import path.
    child = subprocess.run(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        input=pickle.dumps(config),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "HF_HUB_OFFLINE": "1"},
    )
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"transformers failed on this model: {last_words or f'exit code {child.returncode}'}"
    outcome: Model | str = pickle.loads(child.stdout)
    return outcome


def serve() -> None:
    with redirect_stdout(sys.stderr):
        outcome = _outcome(pickle.load(sys.stdin.buffer))
    pickle.dump(outcome, sys.stdout.buffer)
