"""What to compute: plain value types that need neither TVM nor NumPy."""

from metasched.workload.base import Workload
from metasched.workload.dtypes import DTYPES, DType, dtype_of, known_dtype
from metasched.workload.epilogue import Step
from metasched.workload.experts import Experts
from metasched.workload.function import Function
from metasched.workload.grouped import GroupedMatmul
from metasched.workload.kinds import KINDS, as_workload, kind_part, workload_from_description
from metasched.workload.matmul import LAYOUTS, Matmul
from metasched.workload.operand import Operand, OperandRole
from metasched.workload.shape_text import parse_shape

__all__ = [
    "DTYPES",
    "KINDS",
    "LAYOUTS",
    "DType",
    "Experts",
    "Function",
    "GroupedMatmul",
    "Matmul",
    "Operand",
    "OperandRole",
    "Step",
    "Workload",
    "as_workload",
    "dtype_of",
    "kind_part",
    "known_dtype",
    "parse_shape",
    "workload_from_description",
]
