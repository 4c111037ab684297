"""The examples, and the package as it is installed elsewhere."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from metasched.workers.imports import keep_torch_out

ROOT = Path(__file__).parent.parent


def python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=400, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example(example, tmp_path):
    """Each example checks its own result."""
    if "import torch" in example.read_text():
        assert python(example, cwd=tmp_path).strip()
    else:
        script = f"import runpy; from {keep_torch_out.__module__} import *; keep_torch_out(); "
        assert python(
            "-c", f"{script}runpy.run_path({str(example)!r}, None, '__main__')", cwd=tmp_path
        ).strip()


def test_a_wheel_built_from_the_sdist_tunes_from_any_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["metasched"]
    for pattern in ("*.cu", "*.h", "*.html", "*.css", "*.js"):
        shipped = {path.relative_to(site) for path in site.rglob(pattern)}
        assert shipped == {path.relative_to(ROOT) for path in (ROOT / "metasched").rglob(pattern)}

    shutil.rmtree(source)
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": f"{site}:{os.environ.get('PYTHONPATH', '')}"},
    }
    assert python("-c", "import metasched.database as d; print(d.__file__)", **options).startswith(str(site))
    command = ["-m", "metasched", "tune", "8x8x8", "--target", "cpu", "--trials", 1, "--db", "t.db", "--json"]
    assert json.loads(python(*command, **options))[0]["best"]["status"] == "ok"
