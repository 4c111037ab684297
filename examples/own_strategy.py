"""A search strategy of our own: hill climbing, one decision at a time."""

import random

import metasched
from metasched.strategies import WindowedStrategy
from metasched.strategies.genomes import Breeder


class HillClimb(WindowedStrategy):
    name = "hill-climb"
    trials_per_iter = 3

    def start(self, context):
        self.breeder, self.chance = Breeder(context), random.Random(context.seed)
        self.best, self.best_seconds = None, float("inf")

    def propose(self, slots, known):
        found = {}
        for _ in range(100 * len(slots)):
            genome = (
                self.breeder.mutate(self.best, self.chance) if self.best else self.breeder.draw(self.chance)
            )
            candidate = self.breeder.express(genome)  # None if the hardware forbids it
            if candidate and candidate.key not in known:
                found[candidate.key] = candidate
            if len(found) == len(slots):
                break
        return list(found.values()) or None

    def learn(self, candidates, results):
        for candidate, result in zip(candidates, results, strict=True):
            if result.seconds and result.seconds < self.best_seconds:
                self.best = self.breeder.nearest(candidate.space, candidate.decisions)
                self.best_seconds = result.seconds

    def clone(self):
        return HillClimb()


result = metasched.tune(metasched.Matmul(128, 128, 128), strategy=HillClimb(), trials=6, db="tuning.db")
assert result.best.strategy == "hill-climb"
print(result.best.decisions, result.best.seconds)
