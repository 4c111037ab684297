"""Support kernels in plain CUDA C: the checker's, and the baseline's elementwise pass.

They are not TVM programs on purpose, so that a fault in TVM or in a space cannot vouch for itself.
"""

import ctypes
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any, Self

from metasched.compiler.cache import DiskCache
from metasched.compiler.nvrtc import compile_cubin, nvrtc_version
from metasched.records import digest
from metasched.runtime.artifact import Artifact
from metasched.workload import DType, Matmul, Operand, Step


class View(ctypes.Structure):
    """`View` in common.cu."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        *(
            (name, ctypes.c_int64)
            for name in ("batch", "rows", "columns", "batch_step", "row_step", "column_step")
        ),
    )

    @classmethod
    def of(cls, operand: Operand, address: int, transposed: bool = False) -> Self:
        steps = [
            step if extent > 1 else 0 for step, extent in zip(operand.strides, operand.extents, strict=True)
        ]
        order = (0, 2, 1) if transposed else (0, 1, 2)
        return cls(address, *(operand.extents[axis] for axis in order), *(steps[axis] for axis in order))


def view_array(views: Sequence[View]) -> Any:
    """`Operands` in common.cu, which has one spare place so that it is never empty."""
    return (View * (len(views) + 1))(*views)


class _Code(str):
    """A C expression of type `T`, built with Python's operators."""

    def _join(self, sign: str, other: Any) -> "_Code":
        right = other if isinstance(other, str) else f"T({other!r})"
        return _Code(f"T(Wrapping<T>({self}) {sign} Wrapping<T>({right}))")

    def __add__(self, other: Any) -> "_Code":
        return self._join("+", other)

    def __sub__(self, other: Any) -> "_Code":
        return self._join("-", other)

    def __mul__(self, other: Any) -> "_Code":
        return self._join("*", other)

    def __rsub__(self, other: Any) -> "_Code":
        return _Code(f"T({other!r})") - self

    __radd__, __rmul__ = __add__, __mul__


class _CMath:
    def relu(self, x: str) -> _Code:
        return _Code(f"({x} < T(0) ? T(0) : {x})")

    def erf(self, x: str) -> _Code:
        return _Code(f"erf({x})")

    def sigmoid(self, x: str) -> _Code:
        return _Code(f"(T(1) / (T(1) + exp(-{x})))")

    def round_to(self, x: str, dtype: DType) -> _Code:
        return _Code(f"widen<T>(narrow<{dtype.name}>({x}))")


def statements_of(steps: Sequence[Step], elements: Mapping[str, str]) -> str:
    """C that applies the steps to `x`. `elements` are the expressions of their operands."""
    given = {name: _Code(text) for name, text in elements.items()}
    return " ".join(f"x = {step(_CMath(), _Code('x'), given)};" for step in steps)


def support_cubin(
    files: str | Sequence[str], workload: Matmul, steps: Sequence[Step], arch: str, **constants: int | str
) -> bytes:
    """Compiles `files`, which are paths in the package, for the workload's types and these steps."""
    operands = [workload.operands[step.operand] for step in steps if step.operand]
    elements = {operand.name: f"operand[{index}]" for index, operand in enumerate(operands)}
    types = {
        "Input": workload.in_type,
        "Weight": workload.accumulator if workload.weights else workload.in_type,  # decoded, if packed
        "Output": workload.out_type,
        "Accumulator": workload.accumulator,
        "Computed": workload.epilogue_type,
    }
    each_operand = (f"DO({index}, {operand.dtype.name})" for index, operand in enumerate(operands))
    macros = {
        **{name: dtype.name for name, dtype in types.items()},
        **constants,
        "OPERAND_COUNT": len(operands),
        "EACH_OPERAND(DO)": " ".join(each_operand),
        "EPILOGUE": statements_of(steps, elements),
    }
    return compiled([files] if isinstance(files, str) else files, macros, arch)


def source_of(files: Sequence[str], macros: Mapping[str, object]) -> str:
    """The macros, common.cu, and then the files."""
    package, defined = resources.files("metasched"), {"OPERAND_COUNT": 0, "EPILOGUE": "", **macros}
    return "\n".join(
        [
            *(f"#define {name} {value}" for name, value in defined.items()),
            *(package.joinpath(file).read_text() for file in ("baselines/common.cu", *files)),
        ]
    )


def compiled(files: Sequence[str], macros: Mapping[str, object], arch: str) -> bytes:
    source = source_of(files, macros)
    cache, key = DiskCache(), digest([source, arch, nvrtc_version()])
    if (artifact := cache.get(key)) is None:
        artifact = Artifact(files[-1], "cubin", "", compile_cubin(source, arch)[0])
        cache.put(key, artifact)
    return artifact.binary
