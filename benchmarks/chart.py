"""Draws the README's chart from the output of `metasched bench --json`. Needs matplotlib.

python benchmarks/chart.py results.json docs/speedup.png
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

from metasched import Matmul


def main(results, picture):
    rows = [row for row in json.loads(Path(results).read_text()) if row["vs_default"]]
    figure, axes = pyplot.subplots(figsize=(8.5, 0.235 * len(rows) + 1), layout="constrained")
    colours = dict(zip(dict.fromkeys(row["group"] for row in rows), pyplot.cm.tab10.colors, strict=False))
    for group, colour in colours.items():
        places = [place for place, row in enumerate(rows) if row["group"] == group]
        ratios = [rows[place]["vs_default"] for place in places]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colour, label=group)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    names = [str(Matmul.from_description(row["workload"])) for row in rows]
    axes.set_yticks(range(len(rows)), names, fontsize=8)
    axes.set_xscale("log")
    axes.set_xticks([0.8, 1, 1.5, 2, 3, 5, 8], ["0.8", "1", "1.5", "2", "3", "5", "8"])
    axes.minorticks_off()
    axes.set(xlim=(0.75, 9), ylim=(len(rows) - 0.3, -0.7), xlabel="speed-up over cuBLAS's default choice")
    axes.set_title(rows[0]["target"].removeprefix("cuda: "), loc="left")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right", fontsize=8)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
