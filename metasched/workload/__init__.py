"""What to compute: plain value types that need neither TVM nor NumPy."""

from metasched.workload.base import Workload
from metasched.workload.dtypes import DTYPES, DType, dtype_of, known_dtype
from metasched.workload.epilogue import Step
from metasched.workload.function import Function
from metasched.workload.kinds import KINDS, as_workload, workload_from_description
from metasched.workload.matmul import LAYOUTS, Matmul
from metasched.workload.operand import Operand
from metasched.workload.shape_text import parse_shape

__all__ = [
    "DTYPES",
    "KINDS",
    "LAYOUTS",
    "DType",
    "Function",
    "Matmul",
    "Operand",
    "Step",
    "Workload",
    "as_workload",
    "dtype_of",
    "known_dtype",
    "parse_shape",
    "workload_from_description",
]
