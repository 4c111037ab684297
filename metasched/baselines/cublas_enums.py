"""The enums of cuBLAS's headers that we use. Importing this loads no library."""

from enum import IntEnum

from metasched.workload import Matmul
from metasched.workload.epilogue import parse_steps

MAX_ALGORITHMS = 16  # that we ask cuBLASLt's heuristic for
GEMM_DEFAULT = -1  # cublasGemmAlgo_t
PREFERENCE_MAX_WORKSPACE_BYTES = 1  # cublasLtMatmulPreferenceAttributes_t


class DataType(IntEnum):
    """cudaDataType, under our names for the dtypes."""

    float32 = 0
    float64 = 1
    float16 = 2
    int8 = 3
    int32 = 10
    uint32 = 12
    bfloat16 = 14
    float8_e4m3fn = 28


class ComputeType(IntEnum):
    FLOAT32 = 68
    FLOAT64 = 70
    INT32 = 72
    FAST_TF32 = 77


class MatmulAttribute(IntEnum):
    TRANSA = 3
    TRANSB = 4
    EPILOGUE = 7
    BIAS_POINTER = 8
    A_SCALE_POINTER = 17
    B_SCALE_POINTER = 18
    BIAS_DATA_TYPE = 26
    A_SCALE_MODE = 31
    B_SCALE_MODE = 32


class ScaleMode(IntEnum):
    """cublasLtMatmulMatrixScale_t."""

    OUTER_VEC_32F = 3
    VEC128_32F = 4
    BLK128X128_32F = 5


class LayoutAttribute(IntEnum):
    BATCH_COUNT = 5
    STRIDED_BATCH_OFFSET = 6


class Epilogue(IntEnum):
    DEFAULT = 1
    RELU = 2
    BIAS = 4
    RELU_BIAS = RELU | BIAS
    GELU = 32
    GELU_BIAS = GELU | BIAS


# Leading steps that cuBLASLt can fuse, longest first. Its GELU is the tanh form. That counts as a baseline
# for the erf form too, though it does not pass our checks there.
_FUSED_STEPS = {
    ("bias", "relu"): Epilogue.RELU_BIAS,
    ("bias", "gelu"): Epilogue.GELU_BIAS,
    ("bias", "gelu_tanh"): Epilogue.GELU_BIAS,
    ("bias",): Epilogue.BIAS,
    ("relu",): Epilogue.RELU,
    ("gelu",): Epilogue.GELU,
    ("gelu_tanh",): Epilogue.GELU,
    (): Epilogue.DEFAULT,
}


def lt_epilogue(workload: Matmul, fused: bool) -> tuple[Epilogue, int]:
    """cuBLASLt's name for the steps that it takes over, and their number."""
    names = tuple(step.op.name for step in parse_steps(workload.epilogue)) if fused else ()
    return next((code, len(steps)) for steps, code in _FUSED_STEPS.items() if names[: len(steps)] == steps)
