"""Calls of a kernel with nothing left to check but alignment, for operands like ones that it has taken."""

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np

from metasched.runtime.arrays import Arrays, TorchArrays
from metasched.runtime.artifact import GPU_ALIGNMENT, ROWS, WORKSPACE
from metasched.runtime.cpu import CpuExecutable
from metasched.runtime.kernel import Kernel
from metasched.workload import Matmul

# Takes a, b and the bias or None. Returns None, having done nothing, if one is misaligned or has no memory.
Shortcut = Callable[[Any, Any, Any], Any]
# The same for the addresses of A, B and the epilogue's operands.
Launch = Callable[..., Any]


def shortcut(kernel: Kernel, workload: Matmul, arrays: Arrays, shape: tuple[int, ...]) -> Shortcut | None:
    """`workload` has one M, and a dense output that is returned in `shape`."""
    if isinstance(arrays, TorchArrays) and (
        arrays.gpu is not None or isinstance(kernel.executable, CpuExecutable)
    ):
        launch = launcher(kernel, workload, shape, getattr(arrays.torch, workload.out_dtype), arrays.device)

        def on_tensors(a: Any, b: Any, bias: Any) -> Any:
            at_a, at_b = a.data_ptr(), b.data_ptr()
            if not (at_a and at_b):
                return None
            if bias is None:
                return launch(at_a, at_b)
            return launch(at_a, at_b, at_bias) if (at_bias := bias.data_ptr()) else None

        return on_tensors
    if not isinstance(kernel.executable, CpuExecutable):
        return None
    allocate = partial(np.empty, shape, workload.out_type.numpy)
    # Of a, b, c and the bias, those of the output's type are the widest.
    call = kernel.executable.native_call(workload.out_type.size, False)
    rows = (workload.m,) * len(kernel.workload.run_time_extents)

    def on_arrays(a: Any, b: Any, bias: Any) -> Any:
        c = allocate()
        return None if (call(a, b, c, *rows) if bias is None else call(a, b, c, bias, *rows)) else c

    return on_arrays


def launcher(kernel: Kernel, workload: Matmul, shape: tuple[int, ...], dtype: Any, device: Any) -> Launch:
    """For tensors. The result has this shape, dtype and device."""
    import torch

    # No tensor is kept as a model: the first call may run inside a CUDA graph's memory pool, where
    # torch.compile allows nothing to outlive it. PyTorch parses separate sizes faster than a tuple.
    allocate = partial(torch.empty, *shape, dtype=dtype, device=device)
    if device.type == "cuda":
        return _gpu_launch(kernel, workload, allocate, partial(torch.empty, dtype=torch.int8, device=device))
    if not isinstance(kernel.executable, CpuExecutable):  # a library's call, for which PyTorch's stands in
        return lambda *addresses: None
    call = kernel.executable.native_call(dtype.itemsize, True)
    rows = (workload.m,) * len(kernel.workload.run_time_extents)

    def launch(at_a: int, at_b: int, *others: int) -> Any:
        c = allocate()
        return None if call(at_a, at_b, c.data_ptr(), *others, *rows) else c

    return launch


def _gpu_launch(
    kernel: Kernel, workload: Matmul, allocate: Callable[[], Any], allocate_bytes: Callable[[int], Any]
) -> Launch:
    from cuda.bindings.driver import cuCtxGetCurrent

    from metasched.runtime.cuda import CudaExecutable
    from metasched.runtime.cuda_driver import on_gpu, primary_context
    from metasched.runtime.torch_state import stream_getter

    names, gpu, m = (*workload.operands, ROWS, WORKSPACE), kernel.target.index, workload.m
    executable, workspace_bytes = kernel.executable, kernel.executable.workspace_bytes
    context, current_stream = int(primary_context(gpu)), stream_getter()

    def through_bind(*values: int) -> None:
        kernel.bound(names, *values)()

    run = executable.launcher(names) if isinstance(executable, CudaExecutable) else through_bind

    def launch(at_a: int, at_b: int, *others: int) -> Any:
        if (at_a | at_b) % GPU_ALIGNMENT or (others and reduce(or_, others) % GPU_ALIGNMENT):
            return None
        if int(cuCtxGetCurrent()[1]) != context:
            with on_gpu(gpu):
                return launch(at_a, at_b, *others)
        c, at_workspace = allocate(), 0
        if workspace_bytes:
            workspace = allocate_bytes(workspace_bytes)
            at_workspace = workspace.data_ptr()
        run(current_stream(gpu), at_a, at_b, c.data_ptr(), *others, m, at_workspace)
        return c

    return launch
