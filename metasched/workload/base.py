"""What tuning, measuring and storing need of any kind of workload."""

from abc import ABC, abstractmethod
from typing import Any


class Workload(ABC):
    """An immutable, hashable value, whose `str` is a short line for tables."""

    @property
    @abstractmethod
    def name(self) -> str:
        """An identifier; kernel names start with it."""

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    @abstractmethod
    def bytes_moved(self) -> int:
        """The least memory traffic: each input read once, the output written once."""

    @abstractmethod
    def bytes_to_check(self, on_gpu: bool) -> int:
        """The memory that the runner needs for operands and references."""

    @abstractmethod
    def distance(self, other: "Workload") -> float:
        """How little tuning one says of the other."""

    @abstractmethod
    def describe(self, defaults: bool = True) -> dict[str, Any]:
        """Plain data, with its `kind`. Without `defaults` it is what the database stores and keys on."""
