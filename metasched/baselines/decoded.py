"""The vendor libraries on packed weights: they multiply a copy that was decoded beforehand.

That shows what quantising gains. It is no implementation, since the decoding is neither timed nor repeated.
Activations that the workload rounds to fp8 are rounded beforehand too.
"""

import ctypes
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from metasched.baselines.numpy_matmul import array_at, finish_sums, normalised
from metasched.quantization import PackedWeight
from metasched.quantization.activations import rounded_activations
from metasched.runtime.artifact import ROWS
from metasched.runtime.executable import Executable
from metasched.workload import Matmul
from metasched.workload.formats import Packing


@functools.lru_cache(maxsize=2)  # a timer asks for many copies of the same weights
def _decoded(packing: Packing, stored: bytes, dtype: str) -> Any:
    words = np.frombuffer(stored, np.int32).reshape(packing.tiles, packing.tile_words)
    return PackedWeight(packing.format.name, (packing.n, packing.k), words).dequantize(dtype)


@functools.lru_cache(maxsize=1)
def _rounded(workload: Matmul, stored: bytes) -> Any:
    memory = np.frombuffer(stored, np.uint8).copy()
    a = array_at(memory.ctypes.data, workload.operands["a"])
    a[...] = rounded_activations(a, str(workload.scaling))
    return memory


class NumpyOnDecoded:
    """In float32, where NumPy has BLAS."""

    workspace_bytes = 0

    def __init__(self, name: str, workload: Matmul) -> None:
        self.name, self._workload = name, workload

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        workload = self._workload.with_extents({ROWS: addresses.get(ROWS, 0)})
        arrays = {name: array_at(addresses[name], operand) for name, operand in workload.operands.items()}
        packing = workload.operands["b"].packed
        weights = [_decoded(packing, arrays[name].tobytes(), "float32").T for name in workload.weight_names]
        if workload.rounds_activations:
            arrays["a"] = rounded_activations(arrays["a"], str(workload.scaling))

        def run() -> None:
            a = normalised(workload, arrays["a"].astype(np.float32), arrays)
            sums = [a @ b for b in weights]
            with np.errstate(over="ignore"):
                results = finish_sums(workload, sums, arrays, workload.epilogue_type.numpy)
                np.copyto(arrays["c"], results, casting="unsafe")

        return run

    def close(self) -> None:
        _decoded.cache_clear()


class CublasOnDecoded:
    """In the activations' dtype. `load` opens the library on the plain product."""

    def __init__(self, workload: Matmul, load: Callable[[Matmul], Executable]) -> None:
        from metasched.runtime.cuda_driver import DeviceMemory

        self._workload, self._plain = workload, load(replace(workload, weights=None, scaling=None))
        self.name, self.workspace_bytes = self._plain.name, self._plain.workspace_bytes
        self._memory = DeviceMemory()
        self._copies: dict[tuple[int, int], int] = {}  # by the input's address and M; its values stay

    def bind(self, addresses: Mapping[str, int], stream: int = 0) -> Callable[[], object]:
        names = "ab" if self._workload.rounds_activations else "b"
        return self._plain.bind(
            {**addresses, **{name: self._copy(name, addresses) for name in names}}, stream
        )

    def _copy(self, name: str, addresses: Mapping[str, int]) -> int:
        from metasched.runtime.cuda_driver import copy_to_device, copy_to_host

        address, rows = addresses[name], addresses.get(ROWS, 0)
        if (key := (address, rows if name == "a" else 0)) not in self._copies:
            workload = self._workload.with_extents({ROWS: rows})
            operand = workload.operands[name]
            stored = ctypes.create_string_buffer(operand.span_bytes)
            copy_to_host(ctypes.addressof(stored), address, operand.span_bytes)
            plain = (
                _decoded(operand.packed, stored.raw, workload.dtype)
                if operand.packed
                else _rounded(workload, stored.raw)
            )
            self._copies[key] = self._memory.allocate(plain.nbytes)
            copy_to_device(self._copies[key], plain.ctypes.data, plain.nbytes)
        return self._copies[key]

    def close(self) -> None:
        self._plain.close()
        self._memory.close()
        _rounded.cache_clear()
        _decoded.cache_clear()
