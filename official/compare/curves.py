"""Draws the loss and one metric of runs: training as a thin line, and evaluations as dots."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from official.errors import printable

from .runs import Run

_STYLES: dict[str, dict[str, Any]] = {
    "train": {"linewidth": 1, "alpha": 0.6},
    "eval": {"linewidth": 1.8, "marker": "o", "markersize": 4},
}


def draw(runs: Sequence[Run], metric: str, path: Path) -> None:
    import matplotlib  # It takes a second, which --help need not wait for.
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    names = list(dict.fromkeys(["loss", metric]))
    # A name with dollar signs is no formula, and one with letters that the font lacks is no fault.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((1 + 4 * len(names), 3.2 + 0.1 * len(runs)), layout="constrained")
        for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
            for index, run in enumerate(runs):
                for split, style in _STYLES.items():
                    records = run.curve(split, name)
                    epochs = [record.epoch for record in records]
                    values = [record.metrics[name] for record in records]
                    axes.plot(epochs, values, color=f"C{index}", **style)
            axes.set(xlabel="epoch", title=printable(name))
            axes.grid(alpha=0.3)

        keys = [Line2D([], [], color=f"C{i}", label=printable(r.name)) for i, r in enumerate(runs)]
        keys += [Line2D([], [], color="grey", label=k, **style) for k, style in _STYLES.items()]
        figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, dpi=100)
