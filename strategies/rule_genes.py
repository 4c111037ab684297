"""How evolution varies the decisions of a trace that TVM's rules made."""

import math
import random
from contextlib import suppress
from typing import Any

from tvm import s_tir

from metasched.kinds.function.spaces.generated import RuleDesign
from metasched.kinds.function.spaces.sampled import Sampled
from metasched.records import Decisions

_INLINED = -2
_ATTEMPTS = 20


class RuleGenes:
    """A tile's levels always multiply to its loop's extent, so they change together."""

    def __init__(self, design: RuleDesign, module: Any) -> None:
        self._design, self._module = design, module
        self.names = tuple(name for each in design.samples for name in each.names)
        # Only a replay tells a loop's extent, and gives values for the decisions that a parent lacks.
        self._example = self._replayed(random.Random(0)) or dict.fromkeys(self.names, 1)
        self.mutable = [each for each in design.samples if each.kind != "tile" or self._extent(each) > 1]

    def draw(self, chance: random.Random) -> tuple[int, ...]:
        return self._values(self._replayed(chance) or self._example)

    def mutate(self, values: tuple[int, ...], chance: random.Random) -> tuple[int, ...]:
        decisions, sample = dict(zip(self.names, values, strict=True)), chance.choice(self.mutable)
        now = [decisions[name] for name in sample.names]
        if sample.kind == "tile":
            changed = _with_a_factor_moved(now, sample, chance)
        else:
            # A location that names no loop gives no kernel, and the genome is passed over.
            options = sample.options if sample.kind == "choice" else range(_INLINED, now[0] + 3)
            changed = [chance.choice([value for value in options if value != now[0]] or now)]
        return self._values(decisions | dict(zip(sample.names, changed, strict=True)))

    def closest(self, wanted: Decisions) -> tuple[int, ...]:
        found: list[int] = []
        for sample in self._design.samples:
            values = [wanted.get(name, self._example[name]) for name in sample.names]
            if sample.kind == "tile":
                values = _fitted(values, self._extent(sample))
            elif sample.kind == "choice":
                values = [min((abs(option - values[0]), option) for option in sample.options)[1]]
            found += values
        return tuple(found)

    def _values(self, decisions: Decisions) -> tuple[int, ...]:
        return tuple(decisions[name] for name in self.names)

    def _extent(self, tile: Sampled) -> int:
        return math.prod(self._example[name] for name in tile.names)

    def _replayed(self, chance: random.Random) -> Decisions | None:
        for _ in range(_ATTEMPTS):
            sch = s_tir.Schedule(self._module, seed=chance.randrange(1, 2**31), error_render_level="none")
            with suppress(RuntimeError, ValueError):
                self._design.decided_evenly(chance).apply_to_schedule(sch, remove_postproc=True)
                return self._design.decisions_of(sch)
        return None


def _with_a_factor_moved(levels: list[int], tile: Sampled, chance: random.Random) -> list[int]:
    last, limit = len(levels) - 1, tile.most_innermost or math.inf
    moves = [
        (source, destination, factor)
        for source, size in enumerate(levels)
        for factor in _divisors(size)
        for destination in range(len(levels))
        if destination != source and (destination != last or levels[last] * factor <= limit)
    ]
    if not moves:
        return levels
    # Small steps are the likelier, so that a child stays near its parent.
    ((source, destination, factor),) = chance.choices(moves, [1 / factor for *_, factor in moves])
    moved = list(levels)
    moved[source] //= factor
    moved[destination] *= factor
    return moved


def _divisors(number: int) -> list[int]:
    """Without 1."""
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)} - {1})


def _fitted(wanted: list[int], extent: int) -> list[int]:
    """The inner levels matter most, so they keep what they can, and the outermost takes the rest."""
    inner = []
    for size in reversed(wanted[1:]):
        inner.append(math.gcd(size, extent))
        extent //= inner[-1]
    return [extent, *reversed(inner)]
