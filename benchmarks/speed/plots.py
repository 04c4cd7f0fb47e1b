"""Results as pictures."""

from pathlib import Path

from matplotlib.figure import Figure

from .cases import OURS, Case
from .report import plain
from .results import Results

_COLOURS = {
    OURS: "#0072b2",
    "oneDNN on": "#e69f00",
    "oneDNN on, pinned": "#d55e00",
    "pytorch": "#cc79a7",
    "compiled": "#009e73",
    "compiled, pinned": "#009e73",
}


def speeds(results: Results, path: Path) -> None:
    """A panel for each workload, with a bar for each trainer and layout, and its range."""
    panels: dict[str, list[Case]] = {}
    for case in results.trials:
        if case.trainer != OURS or case == plain(case):
            panels.setdefault(case.workload, []).append(case)
    heights = [len(cases) + 1.5 for cases in panels.values()]
    figure = Figure((8, 0.22 * sum(heights) + 0.3 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for [axes], (workload, cases) in zip(grid, panels.items(), strict=True):
        for row, case in enumerate(cases):
            values, median = results.values(case), results.median(case) or 0
            colour = _COLOURS.get(case.variant) or _COLOURS.get(case.trainer, "#999999")
            spread = [[median - min(values)], [max(values) - median]]
            axes.barh(row, median, xerr=spread, color=colour, error_kw={"linewidth": 0.8})
        labels = [str(case).split(" / ", 1)[1] for case in cases]
        axes.set_yticks(range(len(cases)), labels, fontsize=8)
        axes.set_title(f"{workload}: examples a second", loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def scaling(results: Results, path: Path) -> None:
    """Speed over that of one replica alone, against the number of replicas."""
    lines: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for case in results.trials:
        speed_up = results.speed_up(case)
        if speed_up and case.trainer == OURS and case.variant in ("", "weak") and not case.flags:
            label = f"{case.strategy}, {case.variant or 'strong'}"
            points = lines.setdefault(case.workload, {}).setdefault(label, [(1, 1.0)])
            points.append((case.replicas, speed_up))
    if not lines:
        return
    figure = Figure((4 * len(lines), 3.4), layout="constrained")
    [row] = figure.subplots(1, len(lines), squeeze=False)
    for axes, (workload, curves) in zip(row, lines.items(), strict=True):
        counts = sorted({count for points in curves.values() for count, _ in points})
        axes.plot(counts, counts, ":", color="black", label="ideal")
        for label, points in curves.items():
            style = "o--" if label.endswith("weak") else "o-"
            axes.plot(*zip(*sorted(points), strict=True), style, label=label, markersize=3)
        axes.set(title=workload, xlabel="replicas", ylabel="speed-up", xticks=counts)
        axes.legend(fontsize=7)
    figure.savefig(path, dpi=100)
