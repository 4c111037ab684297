"""What the driver is given for a launch, whether its addresses are bound or keep changing."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from time import sleep
from types import SimpleNamespace

import pytest
from cuda.bindings import driver

from metasched.runtime import cuda
from metasched.runtime.artifact import Artifact, Launch, TensorMap

NAMES = ("a", "b", "c", "m", "workspace")
MAPS = {
    "a_map": TensorMap("a", 0, "FLOAT16", (64, 99, 1), (128, 128), (64, 8, 1), 128, 128, run_time_rows=True),
    "copy_map": TensorMap("workspace", 512, "FLOAT16", (64, 32, 1), (128, 128), (64, 8, 1), 128, 128),
}
LAUNCHES = (
    Launch("copy", ("b", "workspace_512"), (3, 1, 1), (64, 1, 1), 1, 0, False),
    Launch("main", ("c", "m", "copy_map", "a_map"), (4, 1, 1), (128, 1, 1), 2, 0, True),
)


@pytest.fixture
def launched(monkeypatch):
    """Each launch's stream and its arguments' first 8 bytes. A tensor map's are its address plus its rows."""
    found = []

    def encode(tensor_map, address, rows):
        value = ctypes.c_uint64(address + tensor_map.offset + rows)
        return SimpleNamespace(getPtr=lambda: ctypes.addressof(value))

    def launch(configuration, name, arguments, _):
        sleep(0)  # as the driver does, this lets other threads run
        count = next(len(each.arguments) for each in LAUNCHES if each.kernel.encode() == name)
        pointers = (ctypes.c_void_p * count).from_address(arguments)
        found.append(
            (int(configuration.hStream), *(ctypes.c_uint64.from_address(at).value for at in pointers))
        )
        return (0,)

    monkeypatch.setattr(cuda, "_encode", encode)
    monkeypatch.setattr(driver, "cuLaunchKernelEx", launch)
    monkeypatch.setattr(driver, "cuModuleGetFunction", lambda module, name: (0, name))
    for name in ("cuModuleLoadData", "cuFuncSetAttribute"):
        monkeypatch.setattr(driver, name, lambda *_: (0, None))
    return found


def executable():
    return cuda.CudaExecutable(Artifact("two", "cubin", "", b"", LAUNCHES, MAPS, 1024))


def test_it_passes_what_bind_passes(launched):
    run = executable().launcher(NAMES)
    for stream, *values in [(0, 1000, 2000, 3000, 7, 2**47), (16, 4000, 5000, 6000, 9, 8000)]:
        run(stream, *values)
        executable().bind(dict(zip(NAMES, values, strict=True)), stream)()
    assert launched[:2] == launched[2:4] == [(0, 2000, 2**47 + 512), (0, 3000, 7, 2**47 + 512, 1007)]
    assert launched[4:6] == launched[6:] == [(16, 5000, 8512), (16, 6000, 9, 8512, 4009)]


def test_a_bound_call_keeps_its_addresses(launched):
    shared = executable()
    first, second = (shared.bind(dict.fromkeys(NAMES, at)) for at in (1000, 2000))
    second(), first()
    assert launched[::2] == [(0, 2000, 2512), (0, 1000, 1512)]


def test_threads_keep_their_own_arguments(launched):
    run = executable().launcher(NAMES)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda at: run(at, at, at, at, 0, at), range(1, 201)))
    expected = [each for at in range(1, 201) for each in ((at, at, at + 512), (at, at, 0, at + 512, at))]
    assert sorted(launched) == sorted(expected)
