"""The calling convention of scheduled kernels: one address for each operand."""

from typing import Any

import tvm
from tvm import tirx

from metasched.runtime.artifact import ROWS

# TVM will not move a block that reads what it writes, so a kernel that accumulates reads C under this name.
OLD_C = "c_old"


def with_pointer_parameters(function: Any) -> Any:
    """The same function, taking one address for each operand instead of a DLTensor."""
    pointers: dict[str, Any] = {}
    declarations = []
    for buffer in function.params:
        if buffer.name == ROWS:
            pointers[ROWS] = buffer
            continue
        name = "c" if buffer.name == OLD_C else buffer.name
        pointer_type = tvm.ir.PointerType(tvm.ir.PrimType(str(buffer.dtype)), "global")
        declarations.append(
            tirx.DeclBuffer(buffer, data=pointers.setdefault(name, tirx.Var(name, pointer_type)))
        )
    body = tirx.SeqStmt([*declarations, function.body])
    return tirx.PrimFunc(list(pointers.values()), body, attrs=function.attrs)
