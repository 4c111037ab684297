"""Calls of a kernel with nothing left to check but alignment, for operands like ones that it has taken."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from metasched.runtime.arrays import Arrays, TorchArrays
from metasched.runtime.artifact import GPU_ALIGNMENT, ROWS, WORKSPACE
from metasched.runtime.cpu import CpuExecutable
from metasched.runtime.kernel import Kernel
from metasched.workload import Matmul

# Takes a, b and the bias or None. Returns None, having done nothing, if one is misaligned or has no memory.
Shortcut = Callable[[Any, Any, Any], Any]

_NAMES = ("a", "b", "c", "bias", ROWS, WORKSPACE)


def shortcut(kernel: Kernel, workload: Matmul, arrays: Arrays, shape: tuple[int, ...]) -> Shortcut | None:
    """`workload` has one M, and a dense output that is returned in `shape`."""
    allocate: Callable[[], Any]
    if isinstance(arrays, TorchArrays):
        # No tensor is kept as a model: the first call may run inside a CUDA graph's memory pool, where
        # torch.compile allows nothing to outlive it. PyTorch parses separate sizes faster than a tuple.
        torch = arrays.torch
        allocate = partial(
            torch.empty, *shape, dtype=getattr(torch, workload.out_dtype), device=arrays.device
        )
        if arrays.gpu is not None:
            return _on_gpu(kernel, workload, torch, allocate)
    else:
        allocate = partial(np.empty, shape, workload.out_type.numpy)
    if not isinstance(kernel.executable, CpuExecutable):
        return None
    for_torch = isinstance(arrays, TorchArrays)
    # Of a, b, c and the bias, those of the output's type are the widest.
    call = kernel.executable.native_call(workload.out_type.size, for_torch)
    rows = (workload.m,) * len(kernel.workload.run_time_extents)

    def on_arrays(a: Any, b: Any, bias: Any) -> Any:
        c = allocate()
        return None if (call(a, b, c, *rows) if bias is None else call(a, b, c, bias, *rows)) else c

    def on_tensors(a: Any, b: Any, bias: Any) -> Any:
        c: Any = allocate()
        at_a, at_b = a.data_ptr(), b.data_ptr()
        others = rows if bias is None else (bias.data_ptr(), *rows)
        return None if not (at_a and at_b and all(others)) or call(at_a, at_b, c.data_ptr(), *others) else c

    return on_tensors if for_torch else on_arrays


def _on_gpu(kernel: Kernel, workload: Matmul, torch: Any, allocate: Callable[[], Any]) -> Shortcut:
    from cuda.bindings.driver import cuCtxGetCurrent

    from metasched.runtime.cuda_driver import on_gpu, primary_context
    from metasched.runtime.torch_state import stream_getter

    bound, m, workspace_bytes, gpu = (
        kernel.bound,
        workload.m,
        kernel.executable.workspace_bytes,
        kernel.target.index,
    )
    context = int(primary_context(gpu))
    current_stream = stream_getter()

    def run(a: Any, b: Any, bias: Any) -> Any:
        at_a, at_b, at_bias = a.data_ptr(), b.data_ptr(), 0 if bias is None else bias.data_ptr()
        if (at_a | at_b | at_bias) % GPU_ALIGNMENT or not (at_a and at_b and (at_bias or bias is None)):
            return None
        if int(cuCtxGetCurrent()[1]) != context:
            with on_gpu(gpu):
                return run(a, b, bias)
        c, at_workspace = allocate(), 0
        if workspace_bytes:
            workspace = a.new_empty(workspace_bytes, dtype=torch.int8)
            at_workspace = workspace.data_ptr()
        bound(_NAMES, current_stream(gpu), at_a, at_b, c.data_ptr(), at_bias, m, at_workspace)()
        return c

    return run
