"""`--audit`: a record of what each step saw and did, for `official.verify` to compare."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from official import files
from official.datasets.order import Plan
from official.datasets.source import Batch
from official.distribute.team import Team
from official.outputs import console
from official.training import hazards, metrics, stock_layers
from official.training.observer import Observer, StepReport
from official.training.state import by_name
from official.training.task import Task

FORMAT_VERSION = 1


class Audit(Observer):
    """Writes `audit.jsonl`, a line a step after one of facts, and the first step's gradient."""

    needs_gradient = True

    def __init__(
        self, task: Task[Any], team: Team, plan: Plan, folder: Path, **more_facts: Any
    ) -> None:
        self._task = task
        self._team = team
        self._folder = folder
        self._path = folder / "audit.jsonl"
        facts = {
            "format_version": FORMAT_VERSION,
            "batch_size": plan.batch_size,
            "micro_batch_size": plan.micro_batch_size,
            "group_size": task.settings.group_size or 1,
            "dtype": task.settings.dtype,
            "portable": task.settings.portable,
            "hazards": hazards.find(task.model),
            "micro_batch_is_fixed": stock_layers.shape_the_recipe(task.model),
            **more_facts,
        }
        if team.is_chief:
            with files.publishing(folder) as staged:
                files.append_json(staged / self._path.name, facts)

    def after_step(self, report: StepReport) -> None:
        local = [example for share in report.shares for example in _examples(share)]
        examples = [example for part in self._team.gather(local) for example in part]
        self._team.on_chief(lambda: self._write(report, examples))

    def _write(self, report: StepReport, examples: list[dict[str, Any]]) -> None:
        model = self._task.model
        line = {
            "step": report.number,
            "examples": examples,
            "figures": console.scalars(metrics.summarize(self._task, report.sums)),
            "counts_only": all((total % 1 == 0).all() for total in report.sums.metrics.values()),
            "weights": {name: _digest(w.numpy()) for name, w in by_name(model.weights).items()},
        }
        files.append_json(self._path, line)
        if report.number == 1 and report.was_applied:
            names = by_name(model.trainable_variables)
            content = safetensors.numpy.save(dict(zip(names, report.gradient, strict=True)))
            files.write_bytes(self._folder / "audit_gradient.safetensors", content)


def _examples(share: Batch) -> Iterator[dict[str, Any]]:
    """Each example's id, and a digest of each of its fields without the padding."""
    arrays = {name: value.numpy() for name, value in share.items()}
    for row, index in enumerate(arrays["id"]):
        fields = {}
        for name, array in arrays.items():
            true_shape = arrays[f"{name}_shape"][row] if f"{name}_shape" in arrays else ()
            unpadded = [slice(size) for size in true_shape]
            fields[name] = _digest(array[row, *unpadded])
        yield fields | {"id": int(index)}


def _digest(value: Any) -> str:
    array = np.asarray(value)
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return hashlib.sha256(content).hexdigest()[:16]
