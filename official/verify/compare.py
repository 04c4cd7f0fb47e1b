"""Compares a run with the reference, and says where they first differ and why they might."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from official.outputs.console import scalars
from official.run import audit_files

from .runs import Run

COLUMNS = ("examples", "loss", "metrics", "weights")
# What rounding may explain when the micro-batches change, in float32.
LOSS_ROUNDING, _METRIC_ROUNDING, _GRADIENT_ROUNDING = 1e-4, 1e-3, 1e-2
_LOOSER_IN_16_BITS = 30
_COUPLED = (
    "An example's result depends on the others in its micro-batch: batch norm over a "
    "replica's local batch, padding that is not masked, or randomness without the example's key."
)


@dataclasses.dataclass(frozen=True)
class Difference:
    column: str  # One of `COLUMNS`.
    where: str
    cause: str


def exactly(reference: Run, other: Run, after: int = 0) -> list[Difference]:
    """The first difference of each kind, in their order. `other` has resumed `after` that step."""
    due = [] if other.status else [number for number in reference.steps if number > after]
    found: dict[str, Difference] = {}
    for number in sorted({*due, *other.steps}):
        for difference in _of_step(number, reference.steps.get(number), other.steps.get(number)):
            found.setdefault(difference.column, difference)
    if not other.status and (names := _unlike(reference.evaluation or {}, other.evaluation or {})):
        cause = "Evaluation is random, or the model keeps state outside its weights."
        found.setdefault("metrics", Difference("metrics", f"the evaluation's {names[0]}", cause))
    return list(found.values())


def up_to_rounding(reference: Run, other: Run) -> list[Difference]:
    """For a first step in other micro-batches, as other hardware would choose them."""
    if not other.steps:
        return exactly(reference, other)
    theirs, ours = reference.steps[1], other.steps[1]
    found = [d for d in _of_step(1, theirs, ours) if d.column == "examples"]
    passes = other.num_micro_batches / reference.num_micro_batches
    found += _unlike_figures(reference, "step 1", theirs["figures"], ours["figures"], passes)
    if unlike := _unlike_gradient(reference, other, _slack(reference) * _GRADIENT_ROUNDING):
        found.append(Difference("weights", f"step 1: the gradient of {unlike}", _COUPLED))
    return found


def evaluations(reference: Run, other: Run) -> list[Difference]:
    """For the same weights, evaluated in micro-batches of twice the size."""
    theirs, ours = (scalars(run.evaluation or {}) for run in (reference, other))
    return list(_unlike_figures(reference, "evaluation", theirs, ours, passes=0.5))


def _unlike_figures(
    reference: Run, when: str, theirs: Mapping[str, float], ours: Mapping[str, float], passes: float
) -> Iterator[Difference]:
    """`passes` is how many micro-batches ours had for each of theirs."""
    for name in sorted(theirs.keys() & ours.keys(), key=lambda name: (name == "loss", name)):
        before, after, column = theirs[name], ours[name], _column(name)
        # Rounding may tip one example of a count.
        is_count = column == "metrics" and reference.steps[1]["counts_only"]
        tipped = 1.5 / theirs["examples"] if is_count else 1e-7
        rounding = _slack(reference) * (LOSS_ROUNDING if column == "loss" else _METRIC_ROUNDING)
        if repr(before) == repr(after) or math.isclose(
            before, after, rel_tol=rounding, abs_tol=tipped
        ):
            continue
        cause = _COUPLED
        if before and abs(after / before - passes) < abs(passes - 1) / 3:
            cause = (
                f"{name} is averaged per replica or micro-batch. Return sums from `forward`, and "
                "what they are divided by from `normalizers`."
            )
        yield Difference(column, f"{when}: {name} is {after:.6g}, not {before:.6g}", cause)


def _slack(reference: Run) -> float:
    return 1 if reference.header["dtype"] == "fp32" else _LOOSER_IN_16_BITS


def _of_step(
    number: int, theirs: Mapping[str, Any] | None, ours: Mapping[str, Any] | None
) -> Iterator[Difference]:
    step = f"step {number}"
    if theirs is None or ours is None:
        cause = "When training ends depends on the layout, or on state that no checkpoint holds."
        yield from (Difference(each, f"{step}: only one run took it", cause) for each in COLUMNS)
        return
    if [e["id"] for e in theirs["examples"]] != [e["id"] for e in ours["examples"]]:
        cause = "`load_data` gives another number of examples in each process."
        yield Difference("examples", f"{step}: other examples", cause)
    for before, after in zip(theirs["examples"], ours["examples"], strict=False):
        if names := _unlike(before, after):
            cause = (
                "Unkeyed augmentation. In a source, draw with tf.random, or from the example's "
                "`key`, and not in Python."
            )
            yield Difference("examples", f"{step}: {names[0]!r} of example {after['id']}", cause)
            break
    unkeyed = (
        "The model draws random numbers without the example's key, or keeps state outside its "
        "weights. Use official.layers.keyed."
    )
    for name in _unlike(theirs["figures"], ours["figures"]):
        values = f"{ours['figures'].get(name)}, not {theirs['figures'].get(name)}"
        yield Difference(_column(name), f"{step}: {name} is {values}", unkeyed)
    if names := _unlike(theirs["weights"], ours["weights"]):
        cause = "A layer assigns to its own variables, or an op is not deterministic."
        yield Difference("weights", f"{step}: the variable {names[0]}", cause)


def _unlike(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> list[str]:
    """Values are compared as text, so that NaN equals NaN."""
    return [name for name in {**theirs, **ours} if repr(theirs.get(name)) != repr(ours.get(name))]


def _column(figure: str) -> str:
    return "loss" if figure == "loss" or figure.startswith("loss_") else "metrics"


def _unlike_gradient(reference: Run, other: Run, tolerance: float) -> str | None:
    paths = [run.folder / audit_files.GRADIENT for run in (reference, other)]
    if not all(path.exists() for path in paths):  # fp16 overflowed, and skipped the step.
        return None
    theirs, ours = map(safetensors.numpy.load_file, paths)
    norms = {name: float(np.linalg.norm(gradient)) for name, gradient in theirs.items()}
    floor = 1e-2 * math.hypot(*norms.values())  # A gradient that should be zero is all rounding.
    for name in filter(norms.__contains__, reference.steps[1]["weights"]):
        if np.linalg.norm(ours[name] - theirs[name]) > tolerance * max(norms[name], floor):
            return str(name)
    return None
