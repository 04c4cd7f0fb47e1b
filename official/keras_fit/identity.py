"""What a fit is. Its `config.json` keeps that, so that only the same job resumes it."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import msgspec
import tensorflow as tf

from official.command import agreement
from official.datasets import hashing
from official.datasets.source import Batch, digest
from official.errors import UserError
from official.keras_fit import batches, code_digest, examination, graph_digest
from official.keras_fit.batches import Epochs, GlobalBatch
from official.keras_fit.examination import Purpose
from official.keras_fit.graph_digest import Digest
from official.outputs.config import DataIdentity, RunConfig
from official.outputs.stored import Count, typed
from official.training import graphs

ADVICE = "To resume, restore that. For another fit, use a new model_dir."


@dataclasses.dataclass(frozen=True)
class _Facts:
    """0.3.0 stored only the first two."""

    first_iteration: int
    optimizer: dict[str, Any]  # Its class, and those of its settings that are numbers.
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)  # Such as the batch size.
    graphs: dict[str, Digest] = dataclasses.field(default_factory=dict)  # By part, such as "loss".
    shapes: dict[str, list[Count]] = dataclasses.field(
        default_factory=dict
    )  # Of the graphs' inputs.


def first_iteration(model: keras.Model, stored: RunConfig | None) -> int:
    if stored:
        return _facts_of(stored.data).first_iteration
    optimizer = getattr(model, "optimizer", None)
    return int(optimizer.iterations) if optimizer else 0


def describe(
    model: keras.Model,
    data: Mapping[Purpose, Epochs],
    variables: Sequence[tf.Variable],
    callbacks: Sequence[Any],
    stored: RunConfig | None,
) -> DataIdentity:
    """Arrays are hashed whole. A dataset is known by the rows that it gives; see `resuming`."""
    train, validation = data["train"], data.get("test")
    arguments = {
        "batch_size": train.batch_size,
        "shuffle": train.shuffles,
        "steps_per_epoch": _as_number(train.steps),
        "class_weight": _as_text(train.class_weight),
        "validation_steps": _as_number(validation.steps) if validation else None,
        "validation_data": "given" if validation else None,
    }
    shapes, parts = _traced_as_before(model, train, variables, stored)
    parts["schedule"] = _schedule_graph(model, variables, callbacks)
    iteration = first_iteration(model, None)
    facts = _Facts(iteration, _optimizer_settings(model), arguments, parts, shapes)
    digests = [each.digest_of_arrays() if each else None for each in (train, validation)]
    return DataIdentity(digests[0], digests[1], msgspec.to_builtins(facts))


def _traced_as_before(
    model: keras.Model, train: Epochs, variables: Sequence[tf.Variable], stored: RunConfig | None
) -> tuple[dict[str, list[int]], dict[str, Digest]]:
    """The shapes of an example, and the graphs for those. A dataset may pad each run otherwise."""
    if stored and not train.are_arrays:
        shapes = _facts_of(stored.data).shapes
        with contextlib.suppress(KeyError, TypeError, ValueError):  # It is another model or data.
            return shapes, _step_graphs(model, train.first, shapes, variables)
    shapes = {name: list(array.shape[1:]) for name, array in train.first.fields.items()}
    return shapes, _step_graphs(model, train.first, shapes, variables)


def continued(
    stored: RunConfig, now: DataIdentity, train: Epochs, assumed: Collection[str], folder: Path
) -> DataIdentity:
    """Returns the identity that the run has from now on, or raises if this is another job.

    Args:
        stored: The run's config.
        now: What `describe` returns for this call.
        train: The call's training data.
        assumed: The parts that the user has declared to be the same.
        folder: The run's.
    """
    before, after = _facts_of(stored.data), _facts_of(now)
    if "data" not in assumed and (which := _other_arrays(stored, now, train)):
        raise refusal(folder, f"a run on other {which}", "data")
    for name, value in before.arguments.items():
        if after.arguments.get(name) != value:
            raise UserError(
                f"{folder} holds a run with the {name} {value}, and not "
                f"{after.arguments.get(name)}. {ADVICE}"
            )
    _check_optimizer(before, after, stored, folder)
    for part, graph in before.graphs.items():
        if part not in assumed and not (part in after.graphs and graph.matches(after.graphs[part])):
            raise refusal(folder, _describe_other(part, stored), part)
    kept = dataclasses.replace(
        after, first_iteration=before.first_iteration, optimizer=before.optimizer
    )
    return dataclasses.replace(now, facts=msgspec.to_builtins(kept))


def refusal(folder: Path, what: str, part: str) -> UserError:
    return UserError(
        f"{folder} holds {what}. For another fit, use a new model_dir. If this is the same one, "
        f'resume with assume_same=["{part}"].'
    )


def _facts_of(identity: DataIdentity) -> _Facts:
    return typed(identity.facts, _Facts, "config.json", "data.facts")


def _other_arrays(stored: RunConfig, now: DataIdentity, train: Epochs) -> str | None:
    if stored.predates_manifests:  # 0.3.0 knew only the first batch.
        first_batch = digest(train.first.fields.values())[:12] if train.are_arrays else None
        return "arrays, or in other batches" if stored.data.train != first_batch else None
    if stored.data.train != now.train:
        return "arrays"
    both_validate = all(
        each.facts["arguments"].get("validation_data") for each in (stored.data, now)
    )
    return "arrays to validate on" if both_validate and stored.data.eval != now.eval else None


def _check_optimizer(before: _Facts, after: _Facts, stored: RunConfig, folder: Path) -> None:
    names = before.optimizer.keys() | after.optimizer.keys()
    if agreement.changed_versions(stored.versions) or stored.predates_manifests:
        # Settings may have been added since.
        names = before.optimizer.keys() & after.optimizer.keys()
    if before.first_iteration != after.first_iteration:
        names -= {"learning_rate"}  # This process has trained on, and callbacks may have set it.
    for name in sorted(names):
        if before.optimizer.get(name) != after.optimizer.get(name):
            raise UserError(
                f"{folder} holds a run whose optimizer had the {name} "
                f"{before.optimizer.get(name)}, and not {after.optimizer.get(name)}. {ADVICE}"
            )


def _describe_other(part: str, stored: RunConfig) -> str:
    what = {
        "model": "a run of a model that computes something else",
        "metrics": "a run with other metrics",
        "schedule": "a run with another schedule for its learning rate",
    }.get(part, f"a run with another {part}")
    if changed := agreement.changed_versions(stored.versions):
        return f"{what}, unless the change of versions makes it look so ({', '.join(changed)})"
    return what


def _optimizer_settings(model: keras.Model) -> dict[str, Any]:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    try:
        settings = optimizer.get_config()
    except NotImplementedError:  # A schedule need not have one.
        settings = {name: value for name, value in vars(optimizer).items() if name[0] != "_"}
    numbers = {name: value for name, value in settings.items() if isinstance(value, int | float)}
    return {"class": type(optimizer).__name__, **numbers}


def _step_graphs(
    model: keras.Model,
    batch: GlobalBatch,
    shapes: Mapping[str, Sequence[int]],
    variables: Sequence[tf.Variable],
) -> dict[str, Digest]:
    """Traces a training step up to its gradient, for examples like these but of `shapes`."""
    ends: dict[str, int] = {}

    def end_of(part: str) -> None:
        ends[part] = len(tf.compat.v1.get_default_graph().get_operations())

    def trace(fields: Batch, keys: tf.Tensor) -> None:
        with examination.forward_pass(model, batches.unpack(batch.structure, fields), keys) as run:
            run.call(training=True)
            for weight in model.trainable_weights:  # So the graph shows which are trained, and how.
                tf.identity(weight.constraint(weight) if weight.constraint else weight)
            end_of("model")
            run.compiled_loss(training=True)
            run.own_losses()
            end_of("loss")
            run.update_metrics()
            end_of("metrics")

    specs = {
        name: tf.TensorSpec([None, *shapes[name]], array.dtype)
        for name, array in batch.fields.items()
    }
    traced = graphs.trace(trace, specs, tf.TensorSpec([None, 2], tf.int64))
    return graph_digest.of_parts(traced.graph, ends, variables)


def _schedule_graph(
    model: keras.Model, variables: Sequence[tf.Variable], callbacks: Sequence[Any]
) -> Digest:
    """That of the optimizer's learning rate, with the code of any `LearningRateScheduler`."""

    def rate() -> tf.Tensor:
        return tf.convert_to_tensor(model.optimizer.learning_rate)

    graph = graphs.trace(rate).graph
    ends = {"schedule": len(graph.get_operations())}
    in_graph = graph_digest.of_parts(graph, ends, variables)["schedule"]
    both = repr([in_graph.structure, *_python_schedules(callbacks)]).encode()
    return Digest(f"{hashing.of_bytes(both):016x}", in_graph.arrays)


def _python_schedules(callbacks: Sequence[Any]) -> Iterator[Any]:
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.LearningRateScheduler):
            yield code_digest.describe(callback.schedule)


def _as_number(steps: int | None) -> int | None:
    return None if steps is None else int(steps)  # It may be one of NumPy's.


def _as_text(class_weight: Mapping[int, float] | None) -> str | None:
    if class_weight is None:
        return None
    return str({int(label): float(class_weight[label]) for label in sorted(class_weight)})
