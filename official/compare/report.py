"""The tables of a comparison, with a column for each run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from official.errors import UserError
from official.run.scores import is_lower_better
from official.settings.flags import show

from . import data, divergence
from .runs import Run

Rows = dict[str, list[str]]  # For each label, a cell for each run.

_MAIN_METRICS = ("accuracy", "dice", "ap", "loss")
_NO_SETTINGS = ("model_dir", "config")  # They differ between any two runs.
_ABSENT = "-"


def choose_metric(runs: Sequence[Run], wanted: str | None) -> str:
    """Returns the metric that stands for quality. Higher is better, except for a loss."""
    evaluated = [run.evaluation for run in runs if run.evaluation]
    common = [name for name in (evaluated or [{}])[0] if all(name in e for e in evaluated)]
    if wanted and wanted not in common:
        raise UserError(f"--metric is {wanted!r}, but all runs have only: {', '.join(common)}.")
    candidates = (wanted, runs[0].config.settings.get("monitor"), *_MAIN_METRICS)
    return next((name for name in candidates if name in common), "loss")


def describe(runs: Sequence[Run], metric: str) -> str:
    sections = {
        "Settings that differ": _settings(runs),
        "Results": _results(runs),
        "Speed": _speed(runs),
        **_time_to_quality(runs, metric),
    }
    lines = _table([run.name for run in runs], sections)
    if caveats := [f"* The scores of {run.name} are {run.caveat}." for run in runs if run.caveat]:
        lines += ["", *caveats]
    first, *others = runs
    if others:
        lines += ["", f"Beside {first.name},"]
    for run in others:
        differences = [divergence.describe(first, run), *data.differences(first, run)]
        lines += [f"  {run.name} {difference}." for difference in differences]
    return "\n".join(lines)


def _settings(runs: Sequence[Run]) -> Rows:
    """A setting that a model does not have is no difference."""
    # Earlier releases made their digests in another way.
    has_digests = len({run.config.predates_manifests for run in runs}) == 1

    def described(run: Run) -> dict[str, str]:
        config = run.config
        flags = {f"--{k}": v for k, v in config.settings.items() if k not in _NO_SETTINGS}
        splits = {"training data": config.data.train, "evaluation data": run.eval_data}
        if not has_digests:
            splits = {name: (value or "").partition(" (")[0] for name, value in splits.items()}
        values = {"model": config.model, **flags, **splits, **config.versions, **config.hardware}
        return {name: show(value) or "none" for name, value in values.items()}

    rows = _rows([described(run) for run in runs])
    return {name: cells for name, cells in rows.items() if len(set(cells) - {_ABSENT}) > 1}


def _results(runs: Sequence[Run]) -> Rows:
    def described(run: Run) -> dict[str, str]:
        mark = "*" if run.caveat else ""
        scores = {k: v for k, v in run.evaluation.items() if not k.startswith("loss_")}
        metrics = {name: f"{value:.4f}{mark}" for name, value in scores.items()}
        is_finished = run.results is not None and run.results.step == run.step
        weights = run.results.weights_sha256[:16] if run.results and is_finished else "unfinished"
        return {"step": str(run.step), **metrics, "weights": weights}

    return _rows([described(run) for run in runs])


def _speed(runs: Sequence[Run]) -> Rows:
    first_speed = runs[0].results and runs[0].results.train_examples_per_second

    def described(run: Run) -> dict[str, str]:
        if not (results := run.results):
            return {}
        cells = {"layout": f"{results.strategy}, {results.num_replicas} {results.device}"}
        if speed := results.train_examples_per_second:
            cells["examples/s"] = f"{speed:,.1f}"
            if first_speed:
                cells["over the first"] = f"{speed / first_speed:.2f}"
        return cells

    return _rows([described(run) for run in runs])


def _time_to_quality(runs: Sequence[Run], metric: str) -> dict[str, Rows]:
    """The goal is the best value that every run has reached."""
    sign = -1 if is_lower_better(metric) else 1

    def scores(run: Run) -> dict[int, float]:
        values = {record.step: record.metrics[metric] for record in run.curve("eval", metric)}
        return {step: sign * value for step, value in values.items() if math.isfinite(value)}

    if not all(map(scores, runs)):
        return {}
    goal = min(max(scores(run).values()) for run in runs)

    def described(run: Run) -> dict[str, str]:
        step = min(step for step, score in scores(run).items() if score >= goal)
        seconds = run.seconds_until(step)
        time = _ABSENT if seconds is None else f"{seconds:,.1f}"
        return {"step": str(step), "seconds of training": time}

    return {f"To reach {metric} {sign * goal:.4f}": _rows([described(run) for run in runs])}


def _rows(columns: Sequence[Mapping[str, Any]]) -> Rows:
    labels = dict.fromkeys(label for column in columns for label in column)
    return {label: [column.get(label, _ABSENT) for column in columns] for label in labels}


def _table(names: Sequence[str], sections: Mapping[str, Rows]) -> list[str]:
    rows = [["", *names]]
    for title, section in sections.items():
        rows.append([title if section else f"{title}: none"])
        rows += [[f"  {label}", *cells] for label, cells in section.items()]
    full_rows = [row for row in rows if len(row) > 1]
    widths = [max(map(len, column)) for column in zip(*full_rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
