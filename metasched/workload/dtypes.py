"""The dtype table. All that differs between element types is a column here."""

import functools
from dataclasses import dataclass
from typing import Any

from metasched.errors import InputError


@dataclass(frozen=True)
class DType:
    name: str  # as NumPy, TVM and PyTorch spell it
    short: str  # in kernel names
    size: int  # bytes
    digits: int  # every integer up to 2**digits is exact (for integers: up to 2**digits - 1)
    accumulator_name: str
    default_out_name: str
    ptx: str
    tensor_map_type: str  # CUtensorMapDataType, for TMA
    aliases: tuple[str, ...] = ()
    is_float: bool = True
    signed: bool = True
    scaled: bool = False  # comes with per-tensor scales, and is for inputs only
    tensor_core_sm: int | None = None  # the first architecture whose tensor cores we use for it
    product_digits: int | None = None  # bits that tensor cores keep of a product, where they drop some

    @property
    def bits(self) -> int:
        return 8 * self.size

    @property
    def accumulator(self) -> "DType":
        return DTYPES[self.accumulator_name]

    @property
    def epsilon(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.digits if self.is_float else 0.0

    @property
    def numpy(self) -> Any:
        import numpy as np

        if hasattr(np, self.name):
            return np.dtype(self.name)
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.name))


# fmt: off
DTYPES = {row.name: row for row in (
    DType("float16", "f16", 2, 11, "float32", "float16", "f16", "FLOAT16", ("fp16", "half"),
          tensor_core_sm=80),
    DType("bfloat16", "bf16", 2, 8, "float32", "bfloat16", "bf16", "BFLOAT16", tensor_core_sm=80),
    DType("float32", "f32", 4, 24, "float32", "float32", "f32", "FLOAT32", ("fp32", "float", "single")),
    DType("float64", "f64", 8, 53, "float64", "float64", "f64", "FLOAT64", ("fp64", "double"),
          tensor_core_sm=80),
    DType("float8_e4m3fn", "fp8", 1, 4, "float32", "bfloat16", "e4m3", "UINT8",
          ("f8", "e4m3", "float8", "float8_e4m3"), scaled=True, tensor_core_sm=89, product_digits=12),
    DType("int8", "i8", 1, 7, "int32", "int32", "s8", "UINT8", ("s8",), is_float=False,
          tensor_core_sm=80),
    DType("int32", "i32", 4, 31, "int32", "int32", "s32", "INT32", ("s32", "int"), is_float=False),
    DType("uint32", "u32", 4, 32, "uint32", "uint32", "u32", "UINT32", ("uint",), is_float=False,
          signed=False),
)}

# How tensor cores read an input dtype under each opt-in precision.
PRECISIONS = {
    "tf32": DType("float32", "tf32", 4, 11, "float32", "float32", "tf32", "TFLOAT32",
                  tensor_core_sm=80, product_digits=10),
}
# fmt: on


def _integer_type(name: str, size: int) -> DType:
    signed, short = name.startswith("int"), name.replace("int", "i").replace("ui", "u")
    digits = 1 if name == "bool" else 8 * size - signed
    return DType(name, short, size, digits, name, name, "", "", is_float=False, signed=signed)


# Every type that an operand can have. No matmul takes those that are not in DTYPES.
ELEMENT_TYPES = {
    "bool": _integer_type("bool", 1),
    **{
        f"{sign}int{8 * size}": _integer_type(f"{sign}int{8 * size}", size)
        for sign in ("", "u")
        for size in (1, 2, 4, 8)
    },
    **DTYPES,
}

_SPELLINGS = {spelling: row for row in DTYPES.values() for spelling in (row.name, row.short, *row.aliases)}


def _spelling(value: Any) -> str:
    text = str(getattr(value, "__name__", None) or getattr(value, "name", value)).strip().lower()
    return text.removeprefix("torch.").removeprefix("numpy.").removeprefix("np.")


def known_dtype(value: Any) -> DType | None:
    """The row for a name, an alias, or a NumPy or PyTorch dtype."""
    try:
        return _look_up(value)
    except TypeError:  # it cannot be hashed
        return None


@functools.lru_cache(maxsize=256, typed=True)  # NumPy takes microseconds to name a dtype
def _look_up(value: Any) -> DType | None:
    return _SPELLINGS.get(_spelling(value))


def dtype_of(value: Any) -> DType:
    if row := known_dtype(value):
        return row
    hint = "float32 with precision tf32" if _spelling(value) in PRECISIONS else f"one of {', '.join(DTYPES)}"
    raise InputError(f"unknown dtype {value!r}; use {hint}")
