"""The inputs on which a kernel is checked, the poison around them, and what a check finds."""

from dataclasses import dataclass

# All bits set: a NaN in every float type.
POISON = 0xFF
# Around inputs, as 16-bit words. A NaN too, but another: one that a kernel carries past C's edge must show.
INPUT_POISON = 0x7FFF
GUARD_BYTES = 4096


@dataclass(frozen=True)
class Draw:
    """Uniform values of magnitude up to `limit`; integers are nonzero with probability `density`."""

    limit: float
    integers: bool
    signed: bool
    density: float = 1.0
    mirror: int = 0  # unless 0, the second half of K repeats the first, times this


@dataclass(frozen=True)
class Case:
    name: str
    seed: int
    draws: dict[str, Draw]
    tolerance: float


@dataclass(frozen=True)
class Verdict:
    fault: str | None
    relative_error: float  # ||result - reference|| / ||reference||
