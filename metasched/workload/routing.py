"""How rows are spread over groups while a kernel is timed. A kernel is right for every routing."""

import math
import re
from collections.abc import Iterable
from typing import Any

from metasched.errors import InputError
from metasched.integers import whole_number

UNIFORM = "uniform"
_MOST_SKEW = 8  # at this exponent the busiest group has more than 99% of the rows

Routing = str | tuple[int, ...]


def checked_routing(value: Any, groups: int, top_k: int) -> Routing:
    """`uniform`, `skew:S`, or the rows that each group was seen to get."""
    value = value.tolist() if hasattr(value, "tolist") else value
    text = str(UNIFORM if value is None else value).strip().lower()
    if text in ("", UNIFORM):
        return UNIFORM
    if skew := re.fullmatch(r"skew:([0-9]*\.?[0-9]+)", text):
        if (exponent := round(float(skew[1]), 3)) > _MOST_SKEW:
            raise InputError(f"a skew is at most {_MOST_SKEW}, not {skew[1]}")
        return f"skew:{exponent:g}" if exponent else UNIFORM
    if isinstance(value, str) and re.fullmatch(r"\[?\s*[0-9]{1,18}([\s,;]+[0-9]{1,18})*\s*\]?", text):
        value = [int(count) for count in re.findall("[0-9]+", text)]
    if isinstance(value, str | dict) or not isinstance(value, Iterable):
        raise InputError(
            f"unknown routing {value!r}; use uniform, a skew as in skew:1.2, or a list of counts"
        )
    counts = [whole_number("a count of the routing", count, least=0) for count in value]
    if len(counts) != groups:
        raise InputError(f"the routing needs one count for each of {groups}, and has {len(counts)}")
    if sum(map(bool, counts)) < top_k:
        raise InputError(f"at least {top_k} of the routing's counts must be above 0")
    return tuple(counts)


def chances(routing: Routing, groups: int, top_k: int) -> list[float]:
    """For each group, how likely a token is to go there. They add up to `top_k`."""
    if isinstance(routing, tuple):
        weights = [float(count) for count in routing]
    else:
        skew = float(routing.partition(":")[2] or 0)
        weights = [float(rank) ** -skew for rank in range(1, groups + 1)]  # Zipf's law
    # A token goes to a group at most once, so what the busiest cannot take is shared among the others.
    ranked = sorted(weights, reverse=True)
    scales = ((top_k - full) / math.fsum(ranked[full:]) for full in range(top_k))
    scale = next(each for each, weight in zip(scales, ranked, strict=False) if each * weight <= 1 + 1e-9)
    return [min(1.0, scale * weight) for weight in weights]
