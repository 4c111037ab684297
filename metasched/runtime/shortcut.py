"""Calls of a kernel with nothing left to check but alignment, for operands like ones that it has taken."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from metasched.runtime.arrays import Arrays, TorchArrays
from metasched.runtime.artifact import GPU_ALIGNMENT, ROWS, WORKSPACE
from metasched.runtime.kernel import Kernel
from metasched.workload import Matmul

# Takes a, b and the bias or None. Returns None, having done nothing, if one is misaligned or has no memory.
Shortcut = Callable[[Any, Any, Any], Any]

_NAMES = ("a", "b", "c", "bias", ROWS, WORKSPACE)
_word_at = ctypes.c_size_t.from_address
_OBJECT_HEADER_BYTES = object.__basicsize__


def _numpy_address(array: Any) -> int:
    """`PyArray_DATA`, whose place is part of NumPy's ABI. The ways that Python offers take 1 µs more."""
    return _word_at(id(array) + _OBJECT_HEADER_BYTES).value


def shortcut(kernel: Kernel, workload: Matmul, arrays: Arrays, shape: tuple[int, ...]) -> Shortcut:
    """`workload` has one M, and a dense output that is returned in `shape`."""
    if not isinstance(arrays, TorchArrays):
        return _on_cpu(kernel, workload, _numpy_address, partial(np.empty, shape, workload.out_type.numpy))
    torch = arrays.torch
    # No tensor is kept as a model: the first call may run inside a CUDA graph's memory pool, where
    # torch.compile allows nothing to outlive it. PyTorch parses separate sizes faster than a tuple.
    allocate = partial(torch.empty, *shape, dtype=getattr(torch, workload.out_dtype), device=arrays.device)
    if arrays.gpu is None:
        return _on_cpu(kernel, workload, torch.Tensor.data_ptr, allocate)
    return _on_gpu(kernel, workload, torch, allocate)


def _on_cpu(
    kernel: Kernel, workload: Matmul, address: Callable[[Any], int], allocate: Callable[[], Any]
) -> Shortcut:
    low_bits, pointer = workload.out_type.size - 1, ctypes.c_void_p
    rows = (workload.m,) if kernel.workload.min_m else ()
    # Outputs seldom recur at one address here, so a generated kernel is not bound first.
    call = getattr(kernel.executable, "call", None)

    def run(a: Any, b: Any, bias: Any) -> Any:
        at_a, at_b, at_bias = address(a), address(b), 0 if bias is None else address(bias)
        if (at_a | at_b | at_bias) & low_bits or not (at_a and at_b and (at_bias or bias is None)):
            return None
        c = allocate()
        if call is None:
            kernel.bound(_NAMES, 0, at_a, at_b, address(c), at_bias, workload.m, 0)()
        elif bias is None:
            call(pointer(at_a), pointer(at_b), pointer(address(c)), *rows)
        else:
            call(pointer(at_a), pointer(at_b), pointer(address(c)), pointer(at_bias), *rows)
        return c

    return run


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
