"""Contenders take turns, and the drift of the device's speed is taken out of their times."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import median

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 41

Sampler = Callable[[], float | None]


def take_turns(
    samplers: Mapping[Hashable, Mapping[Hashable, Sampler]], seconds: float, rest: float = 0
) -> tuple[dict[Hashable, dict[Hashable, float]], int]:
    """The times of each contender's samplers, and the rounds. Each round has a new order.

    After each turn, the device is left idle for `rest` times as long as the turn took.
    """
    order, shuffler = list(samplers), random.Random(0)
    samples: dict[Hashable, dict[Hashable, list[float]]] = defaultdict(lambda: defaultdict(list))
    end, rounds = time.monotonic() + seconds, 0
    while rounds < _FEWEST_ROUNDS or (rounds < _MOST_ROUNDS and time.monotonic() < end):
        shuffler.shuffle(order)
        for key in order:
            start = time.monotonic()
            for name, sample in samplers[key].items():
                if (found := sample()) is not None:
                    samples[name][key].append(found)
            time.sleep(rest * (time.monotonic() - start))
        rounds += 1
    times: dict[Hashable, dict[Hashable, float]] = {key: {} for key in samplers}
    for name, by_key in samples.items():
        for key, found in zip(by_key, steady_medians(list(by_key.values())), strict=True):
            times[key][name] = found
    return times, rounds


def steady_medians(samples: Sequence[Sequence[float]]) -> list[float]:
    """Each contender's median, once every round is scaled to the usual speed: a step of median polish.

    A GPU's clock swings by up to a quarter at its power limit, and a shared CPU has slow spells. Plain
    medians then come from different moments, and their ratio is off by several percent.
    """
    relative = [
        [each / usual for each in own] for own, usual in zip(samples, map(median, samples), strict=True)
    ]
    levels = [median(one_round) for one_round in zip(*relative, strict=True)]
    return [median(each / level for each, level in zip(own, levels, strict=True)) for own in samples]
