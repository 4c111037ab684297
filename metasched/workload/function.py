"""A static TIR function as a workload: its IR as text, and what can be said of it without TVM."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.workload.base import Workload
from metasched.workload.dtypes import DTYPES

ELEMENT_BYTES = {
    "bool": 1,
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{name: DTYPES[name].size for name in ("float16", "bfloat16", "float32", "float64")},
}
_INPUTS_SHOWN = 3


class Use(StrEnum):
    INPUT = "input"
    OUTPUT = "output"
    IN_PLACE = "in-place"  # written, and what it held before may matter
    SCALAR = "scalar"  # a number, which kernels take by address like any input


@dataclass(frozen=True)
class Parameter:
    """A dense, row-major tensor, or a number."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    use: Use

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def written(self) -> bool:
        return self.use in (Use.OUTPUT, Use.IN_PLACE)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_count(self) -> int:
        return self.elements * ELEMENT_BYTES[self.dtype]

    @property
    def numpy(self) -> Any:
        import numpy as np

        return DTYPES[self.dtype].numpy if self.dtype in DTYPES else np.dtype(self.dtype)

    def __str__(self) -> str:
        dtype = self.dtype.replace("float", "f").replace("uint", "u").replace("int", "i")
        return dtype if self.use is Use.SCALAR else f"{dtype}[{'x'.join(map(str, self.shape))}]"

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "dtype": self.dtype, "shape": list(self.shape), "use": self.use.value}

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self:
        if description["dtype"] not in ELEMENT_BYTES:
            raise ValueError(f"unknown dtype {description['dtype']!r}")
        shape = tuple(whole_number("an extent", extent) for extent in description["shape"])
        return cls(str(description["name"]), description["dtype"], shape, Use(description["use"]))


@dataclass(frozen=True, repr=False)
class Function(Workload):
    """Made by `as_workload`. `ir` is TVM's JSON of the PrimFunc, which only `tvm_version` can read."""

    label: str
    parameters: tuple[Parameter, ...]
    operations: int
    tvm_version: str
    ir: str = field(repr=False)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.ir.encode()).hexdigest()[:16]

    @property
    def name(self) -> str:
        return f"tir_{re.sub('[^0-9A-Za-z]+', '_', self.label)[:40]}_{self.fingerprint[:6]}"

    @property
    def outputs(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.written]

    @property
    def accumulate(self) -> bool:
        """As of a matmul: whether a second call gives another result."""
        return any(parameter.use is Use.IN_PLACE for parameter in self.parameters)

    @property
    def slots(self) -> list[str]:
        """What kernels call the parameters, whose own names need not be unique or fit for C."""
        return [f"p{index}" for index in range(len(self.parameters))]

    @property
    def flops(self) -> int:
        return self.operations

    @property
    def bytes_moved(self) -> int:
        return sum(each.byte_count * (1 + (each.use is Use.IN_PLACE)) for each in self.parameters)

    def bytes_to_check(self, on_gpu: bool) -> int:
        """Three cases of operands; on the host also their first state, and bounds in float64."""
        stored = 3 * sum(each.byte_count for each in self.parameters)
        elements = sum(each.elements * (1 + 7 * each.written) for each in self.parameters)
        return stored if on_gpu else 2 * stored + 16 * elements

    def distance(self, other: Workload) -> float:
        """The decisions of one function's kernels mean nothing for another's."""
        return 0.0 if other == self else math.inf

    def __str__(self) -> str:
        inputs = [str(each) for each in self.parameters if each.use is not Use.OUTPUT]
        shown = inputs[:_INPUTS_SHOWN] + ["..."] * (len(inputs) > _INPUTS_SHOWN)
        return f"{self.label}({', '.join(shown)}) #{self.fingerprint[:6]}"

    def __repr__(self) -> str:
        return f"<Function {self}>"

    def describe(self, defaults: bool = True) -> dict[str, Any]:
        """The form to print has the IR's fingerprint; only the stored one, without `defaults`, has the IR."""
        return {
            "kind": "function",
            "name": self.label,
            "dtype": self.outputs[0].dtype,
            "parameters": [parameter.describe() for parameter in self.parameters],
            "flops": self.operations,
            "tvm": self.tvm_version,
            **({"fingerprint": self.fingerprint} if defaults else {"ir": self.ir}),
        }

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self:
        name = description.get("name")
        if not isinstance(description.get("ir"), str):
            raise InputError(f"the description of the function {name!r} lacks its IR; pass the PrimFunc")
        try:
            parameters = tuple(map(Parameter.from_description, description["parameters"]))
            operations = whole_number("flops", description["flops"], least=0)
            function = cls(str(name), parameters, operations, str(description["tvm"]), description["ir"])
            if not function.outputs:
                raise ValueError("it has no output")
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"this release cannot read the function {name!r} ({error}); upgrade metasched"
            ) from error
        return function
