"""Turns rough time estimates into sampling weights."""

from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def favour_fastest(
    estimates: Iterable[tuple[Item, float]], keep: int, sharpness: float
) -> list[tuple[Item, float]]:
    """The `keep` items of least estimated time, each weighted `(least / its time) ** sharpness`.

    An estimate only steers the search, so it may be crude: the measurements decide.
    """
    ranked = sorted(estimates, key=lambda pair: pair[1])[:keep]
    return [(item, max((ranked[0][1] / time) ** sharpness, 0.01)) for item, time in ranked]


def evenly(values: Iterable[int]) -> dict[int, float]:
    return dict.fromkeys(values, 1.0)


def slowest(*times: float) -> float:
    """A soft maximum: limits that are nearly equal hold each other up."""
    return float(sum(time**4 for time in times) ** 0.25)
