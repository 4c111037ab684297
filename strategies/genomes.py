"""Kernels as a trace and its decisions, and the ways in which evolution varies them."""

import functools
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import s_tir

from metasched.records import Decisions, kernel_key
from metasched.spaces import DesignSpace, Space
from metasched.strategies.base import Candidate, TuneContext, passes

_NEIGHBOURS = 8


@dataclass(frozen=True)
class Genome:
    design: int  # which trace
    values: tuple[int, ...]  # of its sampled decisions, in order


class Breeder:
    def __init__(self, context: TuneContext) -> None:
        self._context, self._designs = context, context.design_spaces
        self._cumulative_weights = list(itertools.accumulate(design.weight for design in self._designs))
        self._neighbours = functools.cache(self._find_neighbours)

    def design(self, genome: Genome) -> DesignSpace:
        return self._designs[genome.design]

    def decisions(self, genome: Genome) -> Decisions:
        sketch = self.design(genome).sketch
        return dict(sorted({**sketch.fixed, **dict(zip(sketch.choices, genome.values, strict=True))}.items()))

    def key(self, genome: Genome) -> str:
        return kernel_key(self.design(genome).space.name, self.decisions(genome))

    def draw(self, chance: random.Random) -> Genome:
        (index,) = chance.choices(range(len(self._designs)), cum_weights=self._cumulative_weights)
        choices = self._designs[index].sketch.choices.values()
        return Genome(index, tuple(chance.choices(list(each), list(each.values()))[0] for each in choices))

    def mutate(self, genome: Genome, chance: random.Random) -> Genome:
        """Changes one decision, or moves to a similar trace and keeps the decisions."""
        choices = list(self.design(genome).sketch.choices.values())
        open_places = [place for place, values in enumerate(choices) if len(values) > 1]
        if not open_places or chance.random() < 0.4:
            return self._adapted(chance.choice(self._neighbours(genome.design)), self.decisions(genome))
        place, values = chance.choice(open_places), list(genome.values)
        values[place] = chance.choice([value for value in choices[place] if value != values[place]])
        return Genome(genome.design, tuple(values))

    def cross(self, mother: Genome, father: Genome, chance: random.Random) -> Genome:
        """The mother's trace, with each decision from either parent."""
        theirs = self.decisions(father)
        mixed = {
            name: chance.choice((own, theirs.get(name, own))) for name, own in self.decisions(mother).items()
        }
        return self._adapted(mother.design, mixed)

    def nearest(self, space: Space, decisions: Decisions) -> Genome | None:
        """To a kernel that may come from another workload."""
        ranked = self._by_likeness(space, decisions)
        return self._adapted(ranked[0], decisions) if ranked else None

    def express(self, genome: Genome) -> Candidate | None:
        """Replays the trace with these decisions, and applies the postprocessors."""
        design = self.design(genome)
        # A sketch's choices are the first instructions of its trace.
        pairs = zip(design.trace.insts, design.sketch.choices.values(), genome.values, strict=False)
        trace = s_tir.Trace(
            design.trace.insts, {step: list(values).index(value) for step, values, value in pairs}
        )
        schedule = s_tir.Schedule(self._context.module, seed=1, error_render_level="none")
        try:
            trace.apply_to_schedule(schedule, remove_postproc=True)
        except (RuntimeError, ValueError):
            return None
        candidate = Candidate(design.space, self.decisions(genome), schedule)
        return candidate if passes(self._context.postprocessors, candidate) else None

    def _adapted(self, index: int, wanted: Decisions) -> Genome:
        values = [
            min(options, key=lambda value: abs(value - wanted[name]))
            if name in wanted
            else next(iter(options))
            for name, options in self._designs[index].sketch.choices.items()
        ]
        return Genome(index, tuple(values))

    def _by_likeness(self, space: Space, decisions: Decisions) -> list[int]:
        def distance(index: int) -> float:
            pairs = (
                (value, decisions.get(name, value))
                for name, value in self._designs[index].sketch.fixed.items()
            )
            return sum(0.5 + abs(a - b) / max(abs(a), abs(b)) for a, b in pairs if a != b)

        return sorted(
            (i for i, design in enumerate(self._designs) if design.space.name == space.name), key=distance
        )

    def _find_neighbours(self, index: int) -> Sequence[int]:
        design = self._designs[index]
        return [i for i in self._by_likeness(design.space, design.sketch.fixed) if i != index][
            :_NEIGHBOURS
        ] or [index]
