"""`--audit`: a record of what each step saw and did, for `official.verify` to compare."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from official import files
from official.datasets.order import Plan
from official.datasets.source import Batch
from official.distribute.team import Team
from official.training import console, figures, hazards
from official.training.state import by_name
from official.training.step import Totals, TrainStep
from official.training.task import Task

FORMAT_VERSION = 1


class Audit:
    """Writes `audit.jsonl`, a line a step after one of facts, and the first step's gradient."""

    def __init__(self, task: Task[Any], team: Team, plan: Plan, folder: Path) -> None:
        self._task, self._team, self._folder = task, team, folder
        self._path = folder / "audit.jsonl"
        facts = {
            "format_version": FORMAT_VERSION,
            "batch_size": plan.batch_size,
            "micro_batch_size": plan.micro_batch_size,
            "group_size": task.settings.group_size or 1,
            "dtype": task.settings.dtype,
            "hazards": hazards.find(task.model),
        }
        if team.is_chief:
            files.write_bytes(self._path, json.dumps(facts).encode() + b"\n")

    def record(self, number: int, shares: Sequence[Batch], totals: Totals, step: TrainStep) -> None:
        ours = [example for share in shares for example in _examples(share)]
        examples = [example for part in self._team.gather(ours) for example in part]

        def write() -> None:
            weights = by_name(self._task.model.weights)
            files.append_json(
                self._path,
                {
                    "step": number,
                    "examples": examples,
                    "figures": console.scalars(figures.summarize(self._task, totals.sums)),
                    "counts_only": all(
                        (total % 1 == 0).all()
                        for total in figures.section(totals.sums, "metric").values()
                    ),
                    "weights": {name: _digest(w.numpy()) for name, w in weights.items()},
                },
            )
            if number == 1 and totals.gradient_is_finite:
                names = by_name(self._task.model.trainable_variables)
                gradient = dict(zip(names, step.gradient(totals), strict=True))
                content = safetensors.numpy.save(gradient)
                files.write_bytes(self._folder / "audit_gradient.safetensors", content)

        self._team.on_chief(write)


def _examples(share: Batch) -> Iterator[dict[str, Any]]:
    """Each example's id, and a digest of each of its fields without the padding."""
    arrays = {name: value.numpy() for name, value in share.items()}
    for row, index in enumerate(arrays["id"]):
        fields = {}
        for name, array in arrays.items():
            shape = arrays[f"{name}_shape"][row] if f"{name}_shape" in arrays else ()
            fields[name] = _digest(array[(row, *map(slice, shape))])
        yield fields | {"id": int(index)}


def _digest(value: Any) -> str:
    array = np.asarray(value)
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return hashlib.sha256(content).hexdigest()[:16]
