"""`--audit`: a record of what each step saw and did, for `official.verify` to compare."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy

from official import files
from official.datasets.order import Plan
from official.distribute.process_group import ProcessGroup
from official.engine import metrics
from official.engine.host_weights import by_name
from official.engine.observers.observer import Observer, StepReport
from official.engine.tracing import keras_layers
from official.outputs import console
from official.run import audit_files
from official.training.task import Task

FORMAT_VERSION = 2  # The header of 1 also listed "hazards", which are now refused.


class AuditFile:
    """`audit.jsonl`, with a line a step after a header, and the first step's gradient."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / audit_files.STEPS

    def begin(self, **header: Any) -> None:
        with files.publishing(self._folder) as staged:
            line = {"format_version": FORMAT_VERSION, **header}
            files.append_json(staged / self._path.name, line)

    def add_step(
        self,
        number: int,
        examples: list[dict[str, Any]],
        figures: Mapping[str, float],
        counts_only: bool,
        model: keras.Model,
    ) -> None:
        line = {
            "step": number,
            "examples": examples,
            "figures": figures,
            "counts_only": counts_only,
            "weights": {name: _digest(w.numpy()) for name, w in by_name(model.weights).items()},
        }
        files.append_json(self._path, line)

    def add_gradient(self, by_variable: Mapping[str, np.ndarray]) -> None:
        content = safetensors.numpy.save(dict(by_variable))
        files.write_bytes(self._folder / audit_files.GRADIENT, content)


class Audit(Observer):
    """Fills an `AuditFile` for a task."""

    needs_gradient = True

    def __init__(
        self, task: Task[Any], process_group: ProcessGroup, plan: Plan, folder: Path
    ) -> None:
        self._task = task
        self._process_group = process_group
        self._file = AuditFile(folder)
        if process_group.is_chief:
            self._file.begin(
                batch_size=plan.batch_size,
                micro_batch_size=plan.micro_batch_size,
                group_size=task.settings.group_size or 1,
                dtype=task.settings.dtype,
                portable=task.settings.portable,
                micro_batch_is_fixed=keras_layers.depends_on_micro_batch_size(task.model),
            )

    def after_step(self, report: StepReport) -> None:
        local = [
            example for local_batch in report.local_batches for example in examples_in(local_batch)
        ]
        examples = [example for part in self._process_group.gather(local) for example in part]
        self._process_group.on_chief(lambda: self._write(report, examples))

    def _write(self, report: StepReport, examples: list[dict[str, Any]]) -> None:
        model = self._task.model
        figures = console.scalars(metrics.summarize(self._task, report.sums))
        counts_only = all((total % 1 == 0).all() for total in report.sums.metrics.values())
        self._file.add_step(report.number, examples, figures, counts_only, model)
        if report.number == 1 and report.was_applied:
            names = by_name(model.trainable_variables)
            self._file.add_gradient(dict(zip(names, report.gradient, strict=True)))


def examples_in(batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each example's id, and a digest of each of its fields without the padding."""
    arrays: dict[str, Any] = {name: np.asarray(value) for name, value in batch.items()}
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
