"""Runs a GPU kernel on operands that lie in the host's memory."""

from collections.abc import Collection, Mapping
from contextlib import closing

from cuda.bindings import driver

from metasched.runtime.artifact import WORKSPACE
from metasched.runtime.cuda_driver import DeviceMemory, call
from metasched.runtime.executable import Executable


def run_on_host_arrays(
    executable: Executable,
    host: Mapping[str, int],
    sizes: Mapping[str, int],
    written: Collection[str],
    unread: Collection[str] = (),
) -> None:
    """`host` holds the arguments. Those with `sizes` in bytes are addresses, and get copies on the GPU."""
    with closing(DeviceMemory()) as memory:
        device = {name: memory.allocate(size) for name, size in sizes.items()}
        device[WORKSPACE] = memory.allocate(executable.workspace_bytes)
        for name in sizes.keys() - unread:
            call(driver.cuMemcpyHtoD, device[name], host[name], sizes[name])
        executable.bind({**host, **device})()
        for name in written:
            call(driver.cuMemcpyDtoH, host[name], device[name], sizes[name])
