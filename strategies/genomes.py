"""Kernels as a trace and its decisions, and the ways in which evolution varies them."""

import functools
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir

from metasched.kinds.function.spaces.generated import RuleDesign
from metasched.records import Decisions, kernel_key
from metasched.spaces import DesignSpace, Space
from metasched.strategies.base import Candidate, TuneContext, passes
from metasched.strategies.rule_genes import RuleGenes

_NEIGHBOURS = 8


@dataclass(frozen=True)
class Genome:
    design: int  # which trace
    values: tuple[int, ...]  # of its sampled decisions, in order


class _SketchGenes:
    """The decisions of a sketch, each of which is one of a few values."""

    def __init__(self, choices: Any) -> None:
        self.names, self._choices = tuple(choices), list(choices.values())
        self.mutable = [place for place, values in enumerate(self._choices) if len(values) > 1]

    def draw(self, chance: random.Random) -> tuple[int, ...]:
        return tuple(chance.choices(list(each), list(each.values()))[0] for each in self._choices)

    def mutate(self, values: tuple[int, ...], chance: random.Random) -> tuple[int, ...]:
        place = chance.choice(self.mutable)
        other = chance.choice([value for value in self._choices[place] if value != values[place]])
        return (*values[:place], other, *values[place + 1 :])

    def closest(self, wanted: Decisions) -> tuple[int, ...]:
        return tuple(
            min(options, key=lambda value: abs(value - wanted[name]))
            if name in wanted
            else next(iter(options))
            for name, options in zip(self.names, self._choices, strict=True)
        )


class Breeder:
    def __init__(self, context: TuneContext) -> None:
        self._context, self._designs = context, context.design_spaces
        self._cumulative_weights = list(itertools.accumulate(design.weight for design in self._designs))
        self._neighbours = functools.cache(self._find_neighbours)
        self._genes = functools.cache(self._find_genes)

    def design(self, genome: Genome) -> DesignSpace:
        return self._designs[genome.design]

    def decisions(self, genome: Genome) -> Decisions:
        sampled = dict(zip(self._genes(genome.design).names, genome.values, strict=True))
        return dict(sorted({**self.design(genome).sketch.fixed, **sampled}.items()))

    def key(self, genome: Genome) -> str:
        return kernel_key(self.design(genome).space.name, self.decisions(genome))

    def draw(self, chance: random.Random) -> Genome:
        (index,) = chance.choices(range(len(self._designs)), cum_weights=self._cumulative_weights)
        return Genome(index, self._genes(index).draw(chance))

    def mutate(self, genome: Genome, chance: random.Random) -> Genome:
        """Changes one decision, or moves to a similar trace and keeps the decisions."""
        genes = self._genes(genome.design)
        if not genes.mutable or chance.random() < 0.4:
            return self._adapted(chance.choice(self._neighbours(genome.design)), self.decisions(genome))
        return Genome(genome.design, genes.mutate(genome.values, chance))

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
        design, decisions = self.design(genome), self.decisions(genome)
        schedule = s_tir.Schedule(self._context.module, seed=1, error_render_level="none")
        try:
            design.decided(decisions).apply_to_schedule(schedule, remove_postproc=True)
        except (RuntimeError, ValueError):
            return None
        if design.decisions_of(schedule) != decisions:
            return None  # TVM replaced one that did not fit, which gave another genome's kernel
        candidate = Candidate(design.space, decisions, schedule)
        return candidate if passes(self._context.postprocessors, candidate) else None

    def _adapted(self, index: int, wanted: Decisions) -> Genome:
        return Genome(index, self._genes(index).closest(wanted))

    def _find_genes(self, index: int) -> _SketchGenes | RuleGenes:
        design = self._designs[index]
        if isinstance(design, RuleDesign):
            return RuleGenes(design, self._context.module)
        return _SketchGenes(design.sketch.choices)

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
