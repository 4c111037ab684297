"""Runs the whole model with and without the changes, and refuses those that spoil or slow it."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from metasched.errors import summary
from metasched.torch.changes import Change, apply, tolerance
from metasched.torch.examples import Example, Outputs, difference
from metasched.torch.timing import Comparison, compare

RACE_SECONDS = 2.0
# Below this the model is slower for certain, so the races of single layers have misled.
_MISLED = 0.98


@dataclass(frozen=True)
class Verdict:
    seconds_before: float | None = None
    speedup: float | None = None
    difference: float | None = None


def outputs_differ(expected: Outputs, found: Outputs, narrow: bool) -> float:
    first, last = difference(expected.first, found.first), difference(expected.last, found.last)
    # In 16 bits any other order of sums can flip a near tie between tokens, and all that follows differs.
    chooses = any(not each.is_floating_point() for each in expected.last)
    return first if narrow and chooses and expected.first else max(first, last)


def gains(race: Comparison) -> bool:
    return race.speedup > 1 and race.at_least > _MISLED


def why_not_kept(race: Comparison) -> str:
    doubt = f", and as little as {race.at_least:.2f}x" * (race.speedup > 1)
    return f"the model ran at {race.speedup:.2f}x with it{doubt}"


def keep_what_helps(
    changes: Sequence[Change],
    example: Example,
    layers: Sequence[Any],
    db: str | None,
    timed: bool,
    deadline: float,
) -> Verdict:
    """Sets the refusal of each change that is not to be kept."""

    def kept() -> list[Change]:
        return [each for each in changes if not each.refusal]

    def refuse(some: Sequence[Change], reason: str) -> None:
        for change in some:
            change.refusal = reason

    def seconds(made: Sequence[Change]) -> float:
        apply(made, layers, db)
        return example.seconds()

    apply((), layers, db)
    expected, limit, error = example.outputs(), tolerance(each.use for each in kept()), 0.0
    narrow = limit > tolerance([])
    while kept():
        apply(kept(), layers, db)
        try:
            error = outputs_differ(expected, example.outputs(), narrow)
            if error <= limit:
                break
            reason = f"the model's outputs differed by {error:.1e}"
            apply((), layers, db)
            if outputs_differ(expected, example.outputs(), narrow) > limit:
                reason = "the example gives other outputs each time, so they cannot be compared"
        except RuntimeError as failure:  # as when the model takes a view that needs contiguous rows
            reason = f"the model failed with it: {summary(failure)}"
        refuse([each for each in kept() if each.use.joined] or kept(), reason)
    if not timed:
        return Verdict(difference=error if kept() else 0.0)

    misled = False
    while kept():
        outcome = compare(lambda: seconds(()), lambda: seconds(kept()), RACE_SECONDS, deadline - monotonic())
        # Changes at other numbers of rows than the example's rest on their own races.
        running = sorted((each for each in kept() if each.rows_run), key=lambda each: each.race.speedup)  # type: ignore[union-attr]
        if gains(outcome) or (not running and not misled and outcome.speedup > _MISLED):
            return Verdict(outcome.before, outcome.speedup, error)
        misled = outcome.speedup < _MISLED
        # With no time left for another race, nothing that runs in the example is kept.
        weaker_half = running[: (len(running) + 1) // 2] if monotonic() < deadline else running
        refuse(weaker_half or kept(), why_not_kept(outcome))
    return Verdict(min(seconds(()), seconds(())), 1.0, 0.0)
