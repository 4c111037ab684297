"""What tuning, measuring and storing need of any kind of workload."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from metasched.errors import InputError
from metasched.workload.operand import Operand, OperandRole


class Workload(ABC):
    """An immutable, hashable value, whose `str` is a short line for tables."""

    kind: ClassVar[str]  # its key in the registry of kinds
    package: ClassVar[str | None] = None  # in `kinds/`, if it is not named as the kind is
    carries_code: ClassVar[bool] = False  # its description holds a program, which checking it runs

    @property
    @abstractmethod
    def operands(self) -> dict[str, Operand]:
        """The signature, in the order of a kernel's arguments. The run-time extents follow them."""

    @property
    def run_time_extents(self) -> dict[str, range]:
        """The sizes that a kernel is told in each call, and the values that they may have."""
        return {}

    def with_extents(self, values: Mapping[str, int]) -> Self:
        """The workload of one call, which has these values for its run-time extents."""
        return self

    @property
    def rows(self) -> range | None:
        """The values of M, or of tokens, that it serves; None for a kind that has no such size."""
        return None

    def with_rows(self, least: int, most: int) -> Self:
        raise InputError(f"{self} takes no range of rows")

    def gradients(self) -> tuple[Self, ...]:
        """The products of its backward pass."""
        raise InputError(f"{self} has no backward pass")

    def refusal(self, on_gpu: bool) -> str | None:
        """Why no kernel can be tuned for it on such a device, if none can."""
        return None

    @property
    def is_ragged(self) -> bool:
        """Whether some rows do not start on the 16 bytes that vector loads and TMA need."""
        return not all(each.rows_aligned(16) for each in self.operands.values() if not each.widens)

    def is_part_of(self, other: "Workload") -> bool:
        """Whether `other` is this workload, or a range of M that holds it."""
        return self == other

    @property
    def special_cases(self) -> tuple[Self, ...]:
        """Workloads within this one that are tuned beside it, because other kernels suit them."""
        return ()

    @property
    def quantized(self) -> bool:
        """Whether it has packed weights or arrays of scales, which only some spaces can read."""
        return False

    @property
    def fusions(self) -> tuple[str, ...]:
        """Which of `norm` and `gate` it has. Only the spaces that name them can compute it."""
        return ()

    @property
    def repeatable(self) -> bool:
        """Whether a second call on the same operands leaves the same result."""
        return all(operand.role is not OperandRole.IN_PLACE for operand in self.operands.values())

    @property
    @abstractmethod
    def name(self) -> str:
        """An identifier; kernel names start with it."""

    @property
    def symbol(self) -> str:
        """Its name in an exported library. No other workload has it, whatever else is exported."""
        return self.name

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    @abstractmethod
    def bytes_moved(self) -> int:
        """The least memory traffic: each input read once, the output written once."""

    @property
    def rough_bytes(self) -> int:
        """About `bytes_moved`, and quick enough to sort tens of thousands of workloads by."""
        return self.bytes_moved

    @abstractmethod
    def bytes_to_check(self, on_gpu: bool) -> int:
        """The memory that the runner needs for operands and references."""

    @abstractmethod
    def distance(self, other: "Workload") -> float:
        """How little tuning one says of the other."""

    @abstractmethod
    def describe(self, defaults: bool = True) -> dict[str, Any]:
        """Plain data, with its `kind`. Without `defaults` it is what the database stores and keys on."""

    @classmethod
    @abstractmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self: ...
