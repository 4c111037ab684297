"""Calls of a kernel with nothing left to check but alignment, for operands like ones that it has taken."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from metasched.runtime.arrays import Arrays, TorchArrays
from metasched.runtime.artifact import GPU_ALIGNMENT, ROWS, WORKSPACE
from metasched.runtime.kernel import Kernel
from metasched.workload import Matmul

# Takes a, b and the bias or None. Returns None, having done nothing, if one of them is not aligned.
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
        dtype = workload.out_type.numpy
        return _on_cpu(kernel, workload, _numpy_address, lambda _: np.empty(shape, dtype))
    torch = arrays.torch
    out_dtype = getattr(torch, workload.out_dtype)

    def same_dtype(a: Any) -> Any:
        return a.new_empty(shape)

    def other_dtype(a: Any) -> Any:
        return a.new_empty(shape, dtype=out_dtype)

    allocate = same_dtype if workload.out_dtype == workload.dtype else other_dtype
    if arrays.gpu is None:
        return _on_cpu(kernel, workload, torch.Tensor.data_ptr, allocate)
    return _on_gpu(kernel, workload, torch, allocate)


def _on_cpu(
    kernel: Kernel, workload: Matmul, address: Callable[[Any], int], allocate: Callable[[Any], Any]
) -> Shortcut:
    bound, m, low_bits = kernel.bound, workload.m, workload.out_type.size - 1

    def run(a: Any, b: Any, bias: Any) -> Any:
        at_a, at_b, at_bias = address(a), address(b), 0 if bias is None else address(bias)
        if (at_a | at_b | at_bias) & low_bits:
            return None
        c = allocate(a)
        bound(_NAMES, 0, at_a, at_b, address(c), at_bias, m, 0)()
        return c

    return run


def _on_gpu(kernel: Kernel, workload: Matmul, torch: Any, allocate: Callable[[Any], Any]) -> Shortcut:
    from cuda.bindings.driver import cuCtxGetCurrent

    from metasched.runtime.cuda_driver import on_gpu, primary_context

    bound, m, workspace_bytes, gpu = kernel.bound, workload.m, kernel.workspace_bytes, kernel.target.index
    context = int(primary_context(gpu))
    # What PyTorch's own compiler calls; the public function takes several microseconds.
    current_stream = torch._C._cuda_getCurrentRawStream

    def run(a: Any, b: Any, bias: Any) -> Any:
        at_a, at_b, at_bias = a.data_ptr(), b.data_ptr(), 0 if bias is None else bias.data_ptr()
        if (at_a | at_b | at_bias) % GPU_ALIGNMENT:
            return None
        if int(cuCtxGetCurrent()[1]) != context:
            with on_gpu(gpu):
                return run(a, b, bias)
        c, at_workspace = allocate(a), 0
        if workspace_bytes:
            workspace = a.new_empty(workspace_bytes, dtype=torch.int8)
            at_workspace = workspace.data_ptr()
        bound(_NAMES, current_stream(gpu), at_a, at_b, c.data_ptr(), at_bias, m, at_workspace)()
        return c

    return run
