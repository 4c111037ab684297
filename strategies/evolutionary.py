"""Evolution under a cost model: many kernels are bred and ranked for each one that is measured."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

from metasched.errors import InputError
from metasched.integers import whole_number
from metasched.records import Measurement
from metasched.strategies.base import Candidate, Observation, TuneContext
from metasched.strategies.cost_model import CostModel, shipped_prior
from metasched.strategies.features import kernel_features
from metasched.strategies.genomes import Breeder, Genome
from metasched.strategies.replay_trace import Sampler
from metasched.strategies.trees import preload_xgboost
from metasched.strategies.windowed import WindowedStrategy

_PARENTS = 24
_NEAREST_SHAPES = 3
# What each kernel already in a batch adds to the score of another from its trace: about two percent.
_CROWDING = 0.02
# The same for another of its family, which a space may name among its features.
_FAMILY_CROWDING = 0.004
_REAL_GAIN = 0.995  # smaller steps are within the noise of screening


class Evolutionary(WindowedStrategy):
    """`exploration` is the share of a batch drawn at random. It stops after `patience` trials of no gain."""

    name = "evolutionary"
    trials_per_iter = 16
    learns = True

    def __init__(
        self,
        population: int = 192,
        generations: int = 3,
        exploration: float = 0.125,
        patience: int | None = 96,
    ) -> None:
        super().__init__()
        if not 0 <= exploration <= 1:
            raise InputError(f"exploration is a share from 0 to 1, not {exploration}")
        self.population = whole_number("population", population)
        self.generations = whole_number("generations", generations, least=0)
        self.exploration = exploration
        self.patience = None if patience is None else whole_number("patience", patience)

    def clone(self) -> Self:
        return type(self)(self.population, self.generations, self.exploration, self.patience)

    def start(self, context: TuneContext) -> None:
        if context.workload is None or context.target is None:
            raise InputError("an evolutionary search needs a context with a workload and a target")
        self._context, self._workload, self._target = context, context.workload, context.target
        self._breeder, self._sampler = Breeder(context), Sampler(context, max_fail_count=100)
        self._model = CostModel(context.target, shipped_prior(context.target.arch))
        self._observations = list(context.history)
        self._families: dict[int, float | None] = {}

    def learn(self, candidates: Sequence[Candidate], results: Sequence[Measurement]) -> None:
        self._sampler.settle()
        for candidate, result in zip(candidates, results, strict=True):
            self._observations.append(
                Observation(self._workload, candidate.space, candidate.decisions, result.seconds)
            )

    def propose(self, slots: Sequence[int], known: set[str]) -> list[Candidate] | None:
        own = [each for each in self._observations if each.workload == self._workload]
        self.converged = self.patience is not None and _trials_since_gain(own) >= self.patience
        if self.converged:
            return None
        self._model.update(self._observations, self._workload)
        chance = random.Random(f"{self._context.seed}/{slots[0]}")
        # Whole batches keep their share of exploration, and so does a run of short ones.
        guided = len(slots) - int((slots[-1] + 1) * self.exploration) + int(slots[0] * self.exploration)
        borrowed = [] if own else self._genomes_of(self._best_of_nearest_shapes())
        ranked = self._evolve([*self._genomes_of(_fastest(own, _PARENTS // 2)), *borrowed], known, chance)

        chosen: dict[str, Candidate] = {}
        for genome in [*ranked[:2], *borrowed, *ranked[2:]]:
            fresh = (
                len(chosen) < guided and (key := self._breeder.key(genome)) not in known and key not in chosen
            )
            if fresh and (candidate := self._breeder.express(genome)):
                chosen[key] = candidate
        rest = slots[len(chosen) :]
        drawn = self._sampler.fill(rest, known | chosen.keys()) if rest else []
        if not own:
            preload_xgboost()  # it loads while this batch is built
        return None if drawn is None and not chosen else [*chosen.values(), *(drawn or [])]

    def _genomes_of(self, observations: Iterable[Observation]) -> list[Genome]:
        return [
            genome for each in observations if (genome := self._breeder.nearest(each.space, each.decisions))
        ]

    def _best_of_nearest_shapes(self) -> list[Observation]:
        others = sorted(
            dict.fromkeys(each.workload for each in self._observations), key=self._workload.distance
        )
        return [
            best
            for workload in others[:_NEAREST_SHAPES]
            for best in _fastest([each for each in self._observations if each.workload == workload], 1)
        ]

    def _evolve(self, proven: list[Genome], known: set[str], chance: random.Random) -> list[Genome]:
        """Untried kernels, most promising first. Spaces that the model does not know are left to chance."""
        breeder, scores = self._breeder, dict[Genome, float]()
        generation = [*proven, *(breeder.draw(chance) for _ in range(self.population))]
        for _ in range(self.generations + 1):
            scores |= self._score([genome for genome in dict.fromkeys(generation) if genome not in scores])
            if not (parents := [*proven, *self._spread_out(scores)[: _PARENTS - len(proven)]]):
                return []
            generation = [
                breeder.mutate(chance.choice(parents), chance)
                if chance.random() < 0.75
                else breeder.cross(chance.choice(parents), chance.choice(parents), chance)
                for _ in range(self.population)
            ]
        return self._spread_out(
            {genome: score for genome, score in scores.items() if breeder.key(genome) not in known}
        )

    def _spread_out(self, scores: dict[Genome, float]) -> list[Genome]:
        """By score, but a batch of near twins would teach little."""
        designs, families, crowded = Counter[int](), Counter[float | None](), {}
        for genome in sorted(scores, key=scores.__getitem__):
            family = self._families[genome.design]
            crowding = _CROWDING * designs[genome.design] + _FAMILY_CROWDING * families[family]
            crowded[genome] = scores[genome] + crowding
            # Twins that are pushed back anyway must not hold back the rest of their family.
            families[family] += family is not None and not designs[genome.design]
            designs[genome.design] += 1
        return sorted(crowded, key=crowded.__getitem__)

    def _score(self, genomes: list[Genome]) -> dict[Genome, float]:
        workload, rows = self._workload, {}
        for genome in genomes:
            space, decisions = self._breeder.design(genome).space, self._breeder.decisions(genome)
            if self._model.knows(space.name) and not space.reject(workload, self._target, decisions):
                rows[genome] = kernel_features(workload, self._target, space, decisions)
                self._families[genome.design] = rows[genome].get("family")
        return dict(zip(rows, self._model.predict(list(rows.values())).tolist(), strict=True)) if rows else {}


def _fastest(observations: Iterable[Observation], count: int) -> list[Observation]:
    return sorted((each for each in observations if each.seconds), key=lambda each: each.seconds or 0)[:count]


def _trials_since_gain(observations: Sequence[Observation]) -> int:
    best, since = None, 0
    for each in observations:
        since += best is not None
        if each.seconds and (best is None or each.seconds < _REAL_GAIN * best):
            best, since = each.seconds, 0
    return since
