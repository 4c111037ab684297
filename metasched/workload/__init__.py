"""What to compute: plain value types that need neither TVM nor NumPy."""

from metasched.workload.dtypes import DTYPES, DType, dtype_of
from metasched.workload.epilogue import Step
from metasched.workload.matmul import LAYOUTS, Matmul, parse_shape
from metasched.workload.operand import Operand

__all__ = ["DTYPES", "LAYOUTS", "DType", "Matmul", "Operand", "Step", "dtype_of", "parse_shape"]
