"""cuBLAS and cuBLASLt on one row-major product. They are column-major, so they compute C.T = B.T @ A.T."""

import ctypes
import functools
import threading
from collections.abc import Mapping
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from cuda import pathfinder

from metasched.baselines.cublas_enums import (
    GEMM_DEFAULT,
    MAX_ALGORITHMS,
    PREFERENCE_MAX_WORKSPACE_BYTES,
    ComputeType,
    DataType,
    LayoutAttribute,
    MatmulAttribute,
    ScaleMode,
)
from metasched.errors import DeviceError
from metasched.runtime.artifact import WORKSPACE
from metasched.workload import Matmul, Operand

LIBRARY_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
# By precision, or else by accumulator: how to compute, and the type of alpha and beta.
_COMPUTE: dict[str, tuple[ComputeType, Any]] = {
    "float32": (ComputeType.FLOAT32, ctypes.c_float),
    "tf32": (ComputeType.FAST_TF32, ctypes.c_float),
    "float64": (ComputeType.FLOAT64, ctypes.c_double),
    "int32": (ComputeType.INT32, c_int32),
}
# Our B is cuBLAS's first factor.
_POINTERS = {
    "bias": MatmulAttribute.BIAS_POINTER,
    "scale_b": MatmulAttribute.A_SCALE_POINTER,
    "scale_a": MatmulAttribute.B_SCALE_POINTER,
}
_SCALE_MODES: dict[str | None, tuple[ScaleMode, ScaleMode]] = {  # of our B, and of our A
    "row": (ScaleMode.OUTER_VEC_32F, ScaleMode.OUTER_VEC_32F),
    "block": (ScaleMode.BLK128X128_32F, ScaleMode.VEC128_32F),
}


class _Heuristic(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("state", c_int32),
        ("rest", c_int32 * 5),
    )


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            f"{name} cannot be loaded; install the cuda extra: pip install '.[cuda]'"
        ) from error


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library("cublasLt" if "Lt" in function else "cublas"), function)(*arguments):
        raise DeviceError(f"{function} failed with cuBLAS status {status}")


def _create(function: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    _call(function, byref(handle), *arguments)
    return handle


def _set(function: str, handle: c_void_p, attribute: int, value: Any) -> None:
    _call(function, handle, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


@functools.cache
def _handle(create: str, gpu: int) -> c_void_p:
    return _create(create)


def start_cublas(gpu: int) -> None:
    """Ahead of the first product. The device's context must be current."""
    for create in ("cublasCreate_v2", "cublasLtCreate"):
        _handle(create, gpu)


def cublas_version() -> str:
    version = _library("cublasLt").cublasLtGetVersion()
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


class _Product:
    # A handle's stream and a descriptor's pointers are state that all threads share.
    lock = threading.Lock()

    def __init__(self, workload: Matmul, accumulate: bool) -> None:
        if workload.accumulator.name not in _COMPUTE:
            raise DeviceError(f"cuBLAS has no {workload.dtype} product")
        self.workload = workload
        self.compute, scalar = _COMPUTE[workload.precision or workload.accumulator.name]
        self.alpha, self.beta = scalar(1), scalar(int(accumulate))
        self.transposes = [int(workload.transposed(name)) for name in "ba"]


class Gemm(_Product):
    """`cublasGemmEx` with the default algorithm, as PyTorch calls it."""

    def __init__(self, workload: Matmul, gpu: int, accumulate: bool) -> None:
        super().__init__(workload, accumulate)
        self.handle = _handle("cublasCreate_v2", gpu)

    def run(self, addresses: Mapping[str, int], stream: int, scattered: int = 0) -> None:
        """With `scattered`, each address is that of an array of so many pointers to matrices."""
        workload, batched = self.workload, self.workload.batch > 1
        count = workload.batch if batched else scattered
        form = "StridedBatched" if batched else "Batched" if scattered else ""
        if max(operand.pitch for operand in workload.operands.values()) >= 2**31:
            raise DeviceError("cuBLAS takes 32-bit pitches")

        def matrix(name: str) -> list[Any]:
            operand = workload.operands[name]
            stride = [c_int64(operand.stride)] * batched
            return [c_void_p(addresses[name]), DataType[operand.dtype.name], operand.pitch, *stride]

        with self.lock:
            _call("cublasSetStream_v2", self.handle, c_void_p(stream))
            workspace = c_void_p(addresses[WORKSPACE]), c_size_t(LIBRARY_WORKSPACE_BYTES)
            _call("cublasSetWorkspace_v2", self.handle, *workspace)
            _call(
                f"cublasGemm{form}Ex",
                *(self.handle, *self.transposes, workload.n, workload.m, workload.k),
                *(byref(self.alpha), *matrix("b"), *matrix("a"), byref(self.beta), *matrix("c")),
                *([count] if count else []),
                *(self.compute, GEMM_DEFAULT),
            )

    def close(self) -> None:
        """The handle is shared, and nothing else was created."""


class LtMatmul(_Product):
    """`cublasLtMatmul` with one of the algorithms that its heuristic proposes, best guess first."""

    def __init__(
        self, workload: Matmul, gpu: int, accumulate: bool, epilogue: int, pointers: list[str], algorithm: int
    ) -> None:
        super().__init__(workload, accumulate)
        self.handle, self.pointers = _handle("cublasLtCreate", gpu), pointers
        self.description = _create(
            "cublasLtMatmulDescCreate", self.compute, DataType[workload.accumulator.name]
        )
        self.layouts = [self._layout(workload.operands[name]) for name in "bac"]
        settings = {
            MatmulAttribute.TRANSA: self.transposes[0],
            MatmulAttribute.TRANSB: self.transposes[1],
            MatmulAttribute.EPILOGUE: epilogue,
        }
        if modes := _SCALE_MODES.get(workload.scaling):
            settings[MatmulAttribute.A_SCALE_MODE], settings[MatmulAttribute.B_SCALE_MODE] = modes
        if "bias" in pointers:
            settings[MatmulAttribute.BIAS_DATA_TYPE] = DataType[workload.out_type.name]
        for attribute, value in settings.items():
            _set("cublasLtMatmulDescSetAttribute", self.description, attribute, c_int32(value))
        self._point_at(dict.fromkeys(pointers, 16))  # the heuristic looks at their alignment only
        try:
            self.algorithm = self._heuristics()[algorithm]
        except (DeviceError, IndexError) as error:
            self.close()
            raise DeviceError(f"cuBLASLt has no algorithm {algorithm} for this workload") from error

    @staticmethod
    def _layout(operand: Operand) -> c_void_p:
        sizes = c_uint64(operand.columns), c_uint64(operand.rows), c_int64(operand.pitch)
        layout = _create("cublasLtMatrixLayoutCreate", DataType[operand.dtype.name], *sizes)
        if operand.batch > 1:
            _set(
                "cublasLtMatrixLayoutSetAttribute",
                layout,
                LayoutAttribute.BATCH_COUNT,
                c_int32(operand.batch),
            )
            _set(
                "cublasLtMatrixLayoutSetAttribute",
                layout,
                LayoutAttribute.STRIDED_BATCH_OFFSET,
                c_int64(operand.stride),
            )
        return layout

    def _point_at(self, addresses: Mapping[str, int]) -> None:
        for name in self.pointers:
            _set(
                "cublasLtMatmulDescSetAttribute", self.description, _POINTERS[name], c_void_p(addresses[name])
            )

    def _heuristics(self) -> list[_Heuristic]:
        preference = _create("cublasLtMatmulPreferenceCreate")
        try:
            _set(
                "cublasLtMatmulPreferenceSetAttribute",
                preference,
                PREFERENCE_MAX_WORKSPACE_BYTES,
                c_uint64(LIBRARY_WORKSPACE_BYTES),
            )
            results, count = (_Heuristic * MAX_ALGORITHMS)(), c_int32()
            _call(
                "cublasLtMatmulAlgoGetHeuristic",
                *(self.handle, self.description, *self.layouts, self.layouts[2]),
                *(preference, MAX_ALGORITHMS, results, byref(count)),
            )
            return [result for result in results[: count.value] if result.state == 0]
        finally:
            _call("cublasLtMatmulPreferenceDestroy", preference)

    def run(self, addresses: Mapping[str, int], stream: int) -> None:
        b, a, c = (
            (c_void_p(addresses[name]), layout) for name, layout in zip("bac", self.layouts, strict=True)
        )
        with self.lock:
            self._point_at(addresses)
            _call(
                "cublasLtMatmul",
                *(self.handle, self.description, byref(self.alpha), *b, *a, byref(self.beta), *c, *c),
                *(byref(self.algorithm), c_void_p(addresses[WORKSPACE]), c_size_t(LIBRARY_WORKSPACE_BYTES)),
                c_void_p(stream),
            )

    def close(self) -> None:
        _call("cublasLtMatmulDescDestroy", self.description)
        for layout in self.layouts:
            _call("cublasLtMatrixLayoutDestroy", layout)
