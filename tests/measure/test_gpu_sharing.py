"""The warning that another program is using the GPU."""

import subprocess
import sys

import pytest

from metasched.measure.gpu_sharing import sign_of_sharing

BUSY_NEIGHBOUR = """
import time
from cuda.bindings import driver
from metasched.runtime.cuda_driver import DeviceMemory, on_gpu
with on_gpu(0):
    memory, start = DeviceMemory().allocate(1 << 28), time.monotonic()
    while True:
        driver.cuMemsetD8(memory, 0, 1 << 28)
        driver.cuStreamSynchronize(0)
        if start and time.monotonic() > start + 1.5:
            start = print("busy", flush=True)
"""


@pytest.mark.parametrize(
    ("processes", "percent", "own_context", "sign"),
    [
        (0, 0, False, None),
        (1, 90, True, None),
        (1, 0, False, "is in use by 1 other process"),
        (3, 0, True, "is in use by 2 other processes"),
        (0, 60, False, "is 60% busy"),
    ],
)
def test_signs(processes, percent, own_context, sign):
    assert sign_of_sharing(processes, percent, own_context) == sign


@pytest.mark.gpu
def test_a_busy_neighbour_is_reported(db):
    with subprocess.Popen([sys.executable, "-c", BUSY_NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            assert neighbour.stdout.readline() == b"busy\n"
            script = f"import metasched; metasched.Tuner('cuda', {db!r}).close()"
            done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        finally:
            neighbour.kill()
    assert "so times may be wrong" in done.stderr
