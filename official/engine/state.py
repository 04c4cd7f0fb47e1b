"""All that a run needs in order to resume. None of it belongs to a replica, so any layout can."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from official import stored
from official.distribute.process_group import ProcessGroup
from official.engine.host_weights import by_name, frozen, sha256, weights_by_replica
from official.engine.optimizer import Optimizer
from official.engine.progress import Progress
from official.engine.weight_average import WeightAverage
from official.errors import UserError
from official.run import checkpoints


class Snapshot(NamedTuple):
    """What a save needs. Later steps change none of it."""

    step: int
    content: checkpoints.Content
    must_be_finite: Mapping[str, np.ndarray]  # Else nothing is written.
    kept_step: int | None  # That of an older checkpoint which must stay, such as the best.
    replicas: Sequence[Sequence[np.ndarray]] = ()  # Each one's weights, which must be the same.


@dataclasses.dataclass
class State:
    """Weights, the optimizer's slots and averaged weights if it trains, and progress."""

    model: keras.Model
    optimizer: Optimizer | None = None
    progress: Progress = dataclasses.field(default_factory=Progress)
    loads_average: bool = False  # Whether the model takes a checkpoint's averaged weights.

    @property
    def average(self) -> WeightAverage | None:
        return self.optimizer.average if self.optimizer else None

    def as_evaluated(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, the model has the weights that are evaluated and exported."""
        return self.average.in_the_model() if self.average else contextlib.nullcontext()

    def snapshot(self, process_group: ProcessGroup, finite_names: Iterable[str]) -> Snapshot:
        """`finite_names` are those of `weights_that_must_be_finite`, from before training."""
        content = self.content()
        has_copies = process_group.num_replicas > 1
        return Snapshot(
            self.progress.step,
            content,
            must_be_finite={name: content.arrays[name] for name in finite_names},
            kept_step=self.progress.best_step,
            replicas=weights_by_replica(self.model, process_group) if has_copies else [],
        )

    def content(self) -> checkpoints.Content:
        arrays = {name: frozen(variable.value) for name, variable in self._variables().items()}
        return checkpoints.Content(arrays, copy.deepcopy(vars(self.progress)))

    def to_bytes(self) -> bytes:
        return checkpoints.encode(*self.content())

    def load(self, content: bytes, origin: str = "The checkpoint") -> None:
        arrays, fields = checkpoints.decode(content)
        progress = stored.typed(fields, Progress, origin, "progress")
        if self.loads_average:
            arrays = checkpoints.with_averages(arrays)
        for name in self._averages():  # An average that the run has not had starts at the weight.
            weight = arrays.get(checkpoints.averaged_by(name))
            if weight is not None:
                arrays.setdefault(name, weight)
        variables = self._variables()
        check_fit(variables, arrays, origin)
        for name, variable in variables.items():
            variable.assign(arrays[name])
        self.progress = progress

    def broadcast(self, process_group: ProcessGroup, source: int = 0) -> None:
        """Gives every worker the state of worker `source`."""
        if process_group.size > 1:
            content = process_group.gather_bytes(
                self.to_bytes() if process_group.index == source else b""
            )[source]
            process_group.together(lambda: self.load(content))

    def weights_sha256(self) -> str:
        """A hash of every weight, moving averages included."""
        return sha256(variable.numpy() for variable in self.model.weights)

    def _variables(self) -> dict[str, keras.Variable]:
        slots = self.optimizer.variables if self.optimizer else []
        weights = by_name(self.model.weights, checkpoints.MODEL)
        return {**weights, **by_name(slots, "optimizer/"), **self._averages()}

    def _averages(self) -> dict[str, keras.Variable]:
        if not self.average:
            return {}
        weights = by_name(self.model.weights, checkpoints.AVERAGE)
        name_by_id = {id(weight): name for name, weight in weights.items()}
        return {name_by_id[id(weight)]: average for weight, average in self.average.pairs}


def check_fit(variables: Mapping[str, Any], arrays: Mapping[str, Any], origin: object) -> None:
    """Raises unless a checkpoint's `arrays` have a value for each variable. `origin` names it."""
    for name, variable in variables.items():
        shape = tuple(variable.shape)
        if name not in arrays or arrays[name].shape != shape:
            found = f"has it as {arrays[name].shape}" if name in arrays else "lacks it"
            raise UserError(
                f"The checkpoint is of another model: this one has {name} of shape {shape}, and "
                f"the checkpoint {found}.",
                advice="Use a new --model_dir.",
            )
        stored.check_kind(arrays[name], tf.as_dtype(variable.dtype).name, origin, name)
