"""What the process does that reads MetaSchedule's lines. A damaged one can crash TVM."""

import base64
import json
import re
from typing import Any

import tvm

from metasched.errors import InputError, summary
from metasched.kinds.function.wrapping import wrap
from metasched.meta_schedule.conversion import foreign_trial
from metasched.meta_schedule.targets import device_of
from metasched.meta_schedule.trials import ForeignTrial
from metasched.target import Target
from metasched.workload import Function

_LENGTH_BYTES = 8


class LineReader:
    def function(self, line: str) -> Function:
        """From `[hash, base64 of a length and the module's JSON]`."""
        try:
            _, encoded = json.loads(line)
            text = base64.b64decode(encoded, validate=True)[_LENGTH_BYTES:].decode(errors="replace")
        except (RecursionError, TypeError, ValueError) as error:
            raise InputError("it is cut short, or is no MetaSchedule workload") from error
        try:
            module = tvm.ir.load_json(text)
        except Exception as error:  # TVM raises many types for IR that is not its own
            version = re.search(r'"tvm_version":\s*"([\w.+-]{1,40})"', text)
            if version and version[1] != tvm.__version__:
                raise InputError(
                    f"TVM {version[1]} wrote it, and {tvm.__version__} cannot read that"
                ) from error
            raise InputError(f"TVM cannot read it: {summary(error, 200)}") from error
        return wrap(module)

    def trial(
        self, function: Function, trace: Any, times: list[float], target: Any, named: Target | None
    ) -> ForeignTrial:
        return foreign_trial(function, _device(target, named), json.dumps(trace), times)


def _device(description: Any, named: Target | None) -> Target:
    if description is None:
        if named is None:
            raise InputError(
                "it names no target; say which device it was measured on, with --target (target=)"
            )
        return named
    try:
        target = tvm.target.Target(description)
    except Exception as error:
        raise InputError(f"TVM cannot read its target: {summary(error, 200)}") from error
    device = device_of(target, named)
    if named and device != named:
        raise InputError(f"it is for {device}, not for {named}")
    return device
