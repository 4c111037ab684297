"""A static TIR function as a workload: its IR as text, and what can be said of it without TVM."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, ClassVar, Self

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.workload.base import Workload
from metasched.workload.dtypes import ELEMENT_TYPES
from metasched.workload.operand import Operand, OperandRole

ELEMENT_BYTES = {name: dtype.size for name, dtype in ELEMENT_TYPES.items() if not dtype.scaled}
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
        return ELEMENT_TYPES[self.dtype].numpy

    def as_operand(self, slot: str) -> Operand:
        is_index = self.use is Use.INPUT and "int" in self.dtype
        return Operand.dense(
            slot,
            ELEMENT_TYPES[self.dtype],
            self.shape,
            role=OperandRole.INDEX if is_index else OperandRole(self.use),
            passed_by="out" if self.use is Use.OUTPUT else "position",
            alias=self.name,
            partly_written=self.written,
        )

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

    kind: ClassVar[str] = "function"
    carries_code: ClassVar[bool] = True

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

    @cached_property
    def operands(self) -> dict[str, Operand]:
        """Numbered, because the parameters' own names need not be unique or fit for C."""
        return {f"p{place}": each.as_operand(f"p{place}") for place, each in enumerate(self.parameters)}

    @property
    def slots(self) -> list[str]:
        return list(self.operands)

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
            "kind": self.kind,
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
