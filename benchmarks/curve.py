"""Draws a run's loss and main metric: `python -m benchmarks.curve RUN METRIC PICTURE`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(run: str, metric: str, picture: str) -> None:
    records = list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))
    figure = Figure((8, 2.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("loss", metric), strict=True):
        for split, style in (("train", "-"), ("eval", "o-")):
            points = [(r["epoch"], r[name]) for r in records if r["split"] == split and name in r]
            if points:
                axes.plot(*zip(*points, strict=True), style, label=split, markersize=3)
        axes.set(xlabel="epoch", title=name)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
