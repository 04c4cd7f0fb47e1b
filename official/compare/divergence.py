"""Whether two runs computed the same, and from which logged step they did not."""

import math
from collections.abc import Iterator

from official.verify.compare import LOSS_ROUNDING

from .runs import Record, Run


def describe(first: Run, other: Run) -> str:
    """Says how `other` went beside `first`."""
    pairs = list(_common_records(first, other))
    unequal = [(a, b) for a, b in pairs if _differing_metric(a, b)]
    if not unequal:
        return _of_equal_records(first, other, [a.step for a, _ in pairs])

    start = unequal[0][0].step
    earlier = [a.step for a, _ in pairs if a.step < start]
    opening = f"is the same up to step {earlier[-1]}, and " if earlier else ""
    apart = [(a, b) for a, b in unequal if not _is_rounding(a, b)]
    if not apart:
        return f"{opening}differs from step {start} on, but only by rounding: {_show(*unequal[0])}"
    a, b = apart[0]
    if a.step > start:
        opening += f"differs by rounding from step {start} on; it "
    return f"{opening}parts at step {a.step}: {_show(a, b)}"


def _of_equal_records(first: Run, other: Run, steps: list[int]) -> str:
    words = "has no logged step in common with it"
    if steps:
        words = f"is the same at every logged step, up to {steps[-1]}"
    if not (first.results and other.results and first.results.step == other.results.step):
        return words
    are_same = first.results.weights_sha256 == other.results.weights_sha256
    return f"{words}; its last weights {'are the same, bit for bit' if are_same else 'differ'}"


def _common_records(first: Run, other: Run) -> Iterator[tuple[Record, Record]]:
    others = _by_span(other)
    for span, record in _by_span(first).items():
        if span in others:
            yield record, others[span]


def _by_span(run: Run) -> dict[tuple[str, int, int], Record]:
    """Keys each record by its split and the steps that it covers, since only equal ones compare."""
    by_span = {}
    last_training_step = 0
    for record in run.curve("train", "loss"):
        by_span["train", last_training_step, record.step] = record
        last_training_step = record.step
    for record in run.curve("eval", "loss"):
        by_span["eval", record.step, record.step] = record
    return dict(sorted(by_span.items(), key=lambda item: item[1].step))


def _differing_metric(a: Record, b: Record) -> str | None:
    """The loss comes first."""
    names = [name for name in ("loss", *a.metrics) if name in b.metrics]
    return next((name for name in names if repr(a.metrics[name]) != repr(b.metrics[name])), None)


def _is_rounding(a: Record, b: Record) -> bool:
    return math.isclose(a.metrics["loss"], b.metrics["loss"], rel_tol=LOSS_ROUNDING)


def _show(a: Record, b: Record) -> str:
    name = _differing_metric(a, b) or "loss"
    return f"{a.split} {name} {b.metrics[name]:.9g} against {a.metrics[name]:.9g}"
