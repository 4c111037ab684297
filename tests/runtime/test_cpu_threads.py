"""The threads of CPU kernels, in programs that fork, start threads or use PyTorch."""

import dataclasses
import pickle
import subprocess
import sys

import pytest
from oracle import build

import metasched
from metasched import Matmul

WORKLOAD = Matmul(128, 128, 128)
PRELUDE = """
import os, pickle, sys, threading
import numpy as np
from metasched import Kernel
from metasched.runtime.executable import load_executable

workload, target, artifact = pickle.load(sys.stdin.buffer)
kernel = Kernel(workload, target, load_executable(artifact, workload, target), None, None)
a, b = np.random.default_rng(0).integers(-2, 3, (2, 128, 128)).astype(np.float32)
expected = a @ b

def check(a=a, b=b):
    assert (np.asarray(kernel(a, b)) == expected).all()

def threads():
    return len(os.listdir("/proc/self/task"))

def in_child(job):
    if not (child := os.fork()):
        job()
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
"""


@pytest.fixture(scope="module")
def programs(cpu):
    """Runs a script on a kernel for four threads, built with a C compiler or without."""
    target = dataclasses.replace(cpu, cores=4)
    candidates = metasched.sample(WORKLOAD, target, 8, spaces=["cpu_packed"])
    built = (build(WORKLOAD, target, each) for each in candidates)
    linked = next(each for each in built if "__TVMBackendParallelLaunch" in each.source)
    artifacts = {"so": linked, "ll": dataclasses.replace(linked, format="ll", binary=linked.source.encode())}

    def run(script, format="so"):
        given = pickle.dumps((WORKLOAD, target, artifacts[format]))
        command = [sys.executable, "-c", 'import sys; sys.modules["torch"] = None' * (format == "ll")]
        command[-1] += PRELUDE + script
        done = subprocess.run(command, input=given, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr.decode()

    return run


@pytest.mark.parametrize("format", ["so", "ll"])
def test_callers_share_one_pool_and_forks_get_their_own(programs, format):
    script = """
before = threads()
check()
with_pool = threads()
assert with_pool > before

done, leave = threading.Barrier(9), threading.Event()
def caller():
    for _ in range(50):
        check()
    done.wait()
    leave.wait()
for _ in range(8):
    threading.Thread(target=caller, daemon=True).start()
for _ in range(10):  # while the others are inside the kernel
    in_child(lambda: (check(), in_child(check)))
done.wait(60)
assert threads() <= with_pool + 8
leave.set()
"""
    programs(script, format)


def test_tensors_run_on_the_threads_of_pytorch(programs):
    script = """
import torch
torch.set_num_threads(3)
x, y = torch.from_numpy(a), torch.from_numpy(b)
torch.ones(1 << 20).exp()
before = threads()
check(x, y)
assert threads() == before
assert "tvm" not in sys.modules and "tvm_ffi" not in sys.modules
in_child(lambda: check(x, y))
"""
    programs(script)
