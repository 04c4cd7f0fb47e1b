"""All that a run needs in order to resume. None of it belongs to a replica, so any layout can."""

import collections
import contextlib
import copy
import dataclasses
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import keras
import msgspec
import numpy as np
import tensorflow as tf

from official import stored
from official.distribute.process_group import ProcessGroup
from official.engine.optimizer import Optimizer
from official.engine.weight_average import WeightAverage
from official.errors import RunError, UserError, agreed
from official.run import checkpoints

STEPS_TO_GROW_SCALE = 2000

_Scale = Annotated[float, msgspec.Meta(gt=0)]


@dataclasses.dataclass
class Progress:
    """Where a run stands. Checkpoints store these fields by name."""

    step: stored.Count = 0
    position: stored.Count = 0  # Examples trained on so far, over all epochs.
    loss_scale: _Scale = 2.0**15  # For fp16.
    steps_at_scale: stored.Count = 0
    scores: list[float] = dataclasses.field(default_factory=list)  # Of scheduled evaluations.
    best_score: float | None = None
    best_step: stored.Count | None = None
    evaluated_step: stored.Count | None = None
    evaluation: dict[str, Any] | None = None  # The metrics at `evaluated_step`.
    examples_per_second: float | None = None
    scoring: dict[str, Any] | None = None  # The flags that `scores` depend on, by name.
    scored_data: str | None = None  # The digest of the examples that they are of. Not in 0.3.0.

    def add_evaluation(self, metrics: dict[str, Any], score: float, is_scheduled: bool) -> None:
        """Notes an evaluation of the current step. A higher `score` is better."""
        self.evaluated_step = self.step
        self.evaluation = metrics
        if is_scheduled:  # Where a user happens to stop must not change the run.
            self.scores.append(score)
        if self.best_score is None or score > self.best_score:
            self.best_score = score
            self.best_step = self.step

    def forget_scores(self) -> None:
        """For when later evaluations cannot be compared with the earlier ones."""
        self.scores = []
        self.best_score = None
        self.evaluated_step = None

    def adjust_loss_scale(self, overflowed: bool) -> None:
        self.steps_at_scale += 1
        if overflowed or self.steps_at_scale >= STEPS_TO_GROW_SCALE:
            self.loss_scale *= 0.5 if overflowed else 2
            self.steps_at_scale = 0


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


def frozen(variable: tf.Variable) -> np.ndarray:
    """Its value on the host. A CPU's is not copied: TensorFlow does that if it has to change it."""
    return np.asarray(variable.read_value())


def weights_by_replica(model: keras.Model, process_group: ProcessGroup) -> list[list[np.ndarray]]:
    copies = [process_group.strategy.experimental_local_results(w.value) for w in model.weights]
    return [list(map(frozen, replica)) for replica in zip(*copies, strict=True)]


def check_same_hashes(hashes: Sequence[str], step: int) -> None:
    if differing := [replica for replica, sha in enumerate(hashes) if sha != hashes[0]]:
        raise agreed(
            RunError(
                f"At step {step} the weights of replica {differing[0]} differ from those of "
                "replica 0, so they were not saved.",
                advice="Look for faulty hardware, unlike devices, or a layer that assigns to its "
                "own variables.",
            )
        )


def weights_that_must_be_finite(model: keras.Model) -> dict[str, keras.Variable]:
    """All but those that are infinite by design, as a mask or a running maximum may start out."""
    weights = by_name(model.weights, checkpoints.MODEL)
    return {name: w for name, w in weights.items() if w.trainable or _is_finite(frozen(w.value))}


def check_finite(arrays: Mapping[str, np.ndarray], step: int) -> None:
    for name, array in arrays.items():
        if not _is_finite(array):
            raise RunError(
                f"At step {step} {name} is not finite, so the weights were not saved.",
                advice="Lower the learning rate, or check the data.",
            )


def _is_finite(array: np.ndarray) -> bool:
    return array.dtype.hasobject or bool(np.isfinite(array).all())


def by_name(variables: Iterable[keras.Variable], prefix: str = "") -> Mapping[str, keras.Variable]:
    """Names variables by their Keras paths, and numbers those that share one."""
    named, seen = {}, collections.Counter[str]()
    for variable in variables:
        suffix = f"#{seen[variable.path]}" if seen[variable.path] else ""
        seen[variable.path] += 1
        named[f"{prefix}{variable.path}{suffix}"] = variable
    return named


def sha256(arrays: Iterable[np.ndarray]) -> str:
    sha = hashlib.sha256()
    for array in arrays:
        sha.update(np.asarray(array, order="C").reshape(-1).view(np.uint8).data)
    return sha.hexdigest()
