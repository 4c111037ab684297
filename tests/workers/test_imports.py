"""Our own processes hide packages that are slow to import, and other libraries must not notice."""

import subprocess
import sys


def test_pytorch_looks_absent_to_other_libraries():
    script = """
import importlib.util, sys
from metasched.workers.imports import keep_torch_out
keep_torch_out()
import tvm, xgboost
from scipy import stats  # as XGBoost does through scikit-learn; it looks into sys.modules["torch"]
assert "torch" not in sys.modules and importlib.util.find_spec("torch") is None
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_tvm_starts_without_looking_for_its_distributed_run_time():
    script = """
import sys
from metasched.workers.imports import keep_disco_out, keep_torch_out
keep_torch_out(), keep_disco_out()
import tvm
assert tvm.runtime.disco is None and not any("runtime.disco" in name for name in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_command_line_spares_xgboost_scikit_learn(tmp_path):
    (tmp_path / "sklearn.py").write_text("raise SystemExit('scikit-learn was imported')")
    command = "-m metasched sample 64x64x64 --target cpu --strategy evolutionary -n 1"
    done = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_program_that_blocks_pytorch_can_search_by_evolution(tmp_path):
    (tmp_path / "sklearn.py").write_text("import scipy.stats  # as the real one does\nraise ImportError")
    script = """
import sys
sys.modules["torch"] = None
import metasched
assert metasched.sample(metasched.Matmul(8, 8, 8), "cpu", 1, strategy="evolutionary")
assert sys.modules["torch"] is None
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
