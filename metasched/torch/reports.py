"""What `optimize` did to a model, and what it measured."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class RowsReport:
    """The choice for a layer at a span of input rows."""

    least: int
    most: int
    what: str  # "alone", "with gradients", or the layers with which it shares a launch
    kernel: str | None  # None where it is left to PyTorch
    reason: str | None  # why it is left to PyTorch
    speedup: float | None  # of the layer by itself

    def __str__(self) -> str:
        rows = f"{self.least}..{self.most}" if self.least < self.most else self.most
        gain = f", {self.speedup:.2f}x" if self.speedup else ""
        return f"M={rows}, {self.what}: " + (f"{self.kernel}{gain}" if self.kernel else f"no ({self.reason})")


@dataclass(frozen=True)
class LayerReport:
    name: str
    n: int
    k: int
    share: float | None  # of the example's time before the change, in the layer's forward
    choices: tuple[RowsReport, ...]

    @property
    def changed(self) -> bool:
        return any(each.kernel for each in self.choices)


@dataclass(frozen=True)
class Report:
    """The times are those of the example, and None where there was none."""

    layers: tuple[LayerReport, ...]
    skipped: Mapping[str, str]  # the reason, by the module's name
    elapsed: float
    seconds_before: float | None = None
    speedup: float | None = None
    difference: float | None = None  # between the outputs, as a fraction of their norm
    norms: tuple[str, ...] = ()  # the modules that now call PyTorch's RMSNorm

    @property
    def seconds_after(self) -> float | None:
        return self.seconds_before / self.speedup if self.seconds_before and self.speedup else None

    @property
    def summary(self) -> str:
        changed = sum(each.changed for each in self.layers)
        words = [f"{changed} of {len(self.layers)} layers run tuned kernels"]
        if self.norms:
            words.append(f"{len(self.norms)} norms take one call each")
        if self.seconds_before and self.seconds_after:
            times = f"{self.seconds_before * 1e3:.4g} ms before, {self.seconds_after * 1e3:.4g} ms after"
            words.append(f"{self.speedup:.2f}x on the example ({times})")
        if self.difference is not None:
            words.append(f"outputs differ by {self.difference:.1e}")
        return "; ".join(words + [f"{len(self.skipped)} skipped"] * bool(self.skipped))

    def __str__(self) -> str:
        """Layers that differ only in their numbers are shown together, the largest share first."""
        alike: dict[tuple[object, ...], list[LayerReport]] = defaultdict(list)
        for layer in self.layers:
            alike[_pattern(layer.name), layer.n, layer.k, layer.choices].append(layer)
        lines = [self.summary]
        for group in sorted(alike.values(), key=lambda group: -sum(each.share or 0 for each in group)):
            first, share = group[0], sum(each.share or 0 for each in group)
            name = f"{_pattern(first.name)} ({len(group)} layers)" if group[1:] else first.name or "the model"
            lines.append(f"{name}: N={first.n}, K={first.k}" + f", {share:.1%} of the time" * bool(share))
            lines += [f"    {each}" for each in first.choices]
        for (name, reason), count in Counter(
            (_pattern(name), why) for name, why in self.skipped.items()
        ).items():
            lines.append(
                f"skipped {name or 'the model'}" + f" ({count} modules)" * (count > 1) + f": {reason}"
            )
        return "\n".join(lines)


def _pattern(name: str) -> str:
    return re.sub(r"\b\d+\b", "*", name)
