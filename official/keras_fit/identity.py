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
from official.engine.tracing import graphs
from official.errors import UserError
from official.internals import keras_hooks
from official.keras_fit import code_digest, graph_digest
from official.keras_fit.epochs import Epochs
from official.keras_fit.graph_digest import GraphDigest
from official.keras_fit.inventory import Inventory
from official.keras_fit.tracing import Purpose
from official.migrate.v0_3 import fit_data
from official.outputs.config import DataIdentity, RunConfig
from official.run import config
from official.stored import Count, typed

ADVICE = "To resume, restore that. For another fit, use a new model_dir."
_PARTS = ("schedule", "model", "loss", "metrics", "update")


@dataclasses.dataclass(frozen=True)
class _Metadata:
    """0.3.0 stored only the first two."""

    first_iteration: int
    optimizer: dict[str, Any]  # Of each, its class and those of its settings that are numbers.
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)  # Such as the batch size.
    # By part, such as "loss"; and the shapes of those graphs' inputs.
    graphs: dict[str, GraphDigest] = dataclasses.field(default_factory=dict)
    shapes: dict[str, list[Count]] = dataclasses.field(default_factory=dict)


def first_iteration(model: keras.Model, stored: RunConfig | None) -> int:
    """How many steps the model's optimizers had taken before the fit. A GAN has several."""
    if stored:
        return _metadata_of(stored.data).first_iteration
    optimizers = {
        id(each): each
        for layer in keras_hooks.all_layers(model)
        for each in _optimizers_in(list(vars(layer).values()))
    }
    return sum(int(optimizer.iterations) for optimizer in optimizers.values())


def _optimizers_in(value: Any) -> Iterator[keras.Optimizer]:
    if isinstance(value, keras.Optimizer):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _optimizers_in(part)


def describe(
    model: keras.Model,
    data: Mapping[Purpose, Epochs],
    inventory: Inventory,
    callbacks: Sequence[Any],
    micro_batch_size: int | None,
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
    if inventory.trace("train")[0].trains_batch_norm:  # It takes each micro-batch alone.
        arguments["micro_batch_size"] = micro_batch_size
    shapes, parts = _traced_as_before(inventory, train, stored)
    parts = {"schedule": _schedule_graph(inventory, callbacks), **parts}
    iteration = first_iteration(model, None)
    metadata = _Metadata(iteration, _optimizer_settings(inventory), arguments, parts, shapes)
    digests = [each.digest_of_arrays() if each else None for each in (train, validation)]
    return DataIdentity(digests[0], digests[1], msgspec.to_builtins(metadata))


def _traced_as_before(
    inventory: Inventory, train: Epochs, stored: RunConfig | None
) -> tuple[dict[str, list[int]], dict[str, GraphDigest]]:
    """The shapes of a batch, and the graphs for those. A dataset may begin each run with others."""

    def digests(shapes: dict[str, list[int]]) -> dict[str, GraphDigest]:
        step, parts = inventory.trace("train", shapes)
        graph = step.function.graph
        return graph_digest.of_parts(graph, parts.of(graph), inventory.variables)

    if stored and not train.are_arrays and (shapes := _metadata_of(stored.data).shapes):
        with contextlib.suppress(KeyError, UserError):  # It is another model, or other data.
            return shapes, digests(shapes)
    shapes = {name: list(array.shape) for name, array in train.first.fields.items()}
    return shapes, digests(shapes)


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
    before, after = _metadata_of(stored.data), _metadata_of(now)
    if "data" not in assumed and (which := _other_arrays(stored, now, train)):
        raise refusal(folder, f"a run on other {which}", "data")
    for name, value in before.arguments.items():
        if after.arguments.get(name) != value:
            raise UserError(
                f"{folder} holds a run with the {name} {value}, and not "
                f"{after.arguments.get(name)}.",
                advice=ADVICE,
            )
    _check_optimizer(before, after, stored, folder)
    for part in [part for part in _PARTS if part in before.graphs and part not in assumed]:
        if part == "update" and {"model", "schedule"} & set(assumed):  # It shows those too.
            continue
        if not (part in after.graphs and before.graphs[part].matches(after.graphs[part])):
            raise refusal(folder, _describe_other(part, stored), part.replace("update", "model"))
    kept = dataclasses.replace(
        after, first_iteration=before.first_iteration, optimizer=before.optimizer
    )
    return dataclasses.replace(now, facts=msgspec.to_builtins(kept))


def refusal(folder: Path, what: str, part: str) -> UserError:
    return UserError(
        f"{folder} holds {what}. For another fit, use a new model_dir. If this is the same one, "
        f'resume with assume_same=["{part}"].'
    )


def _metadata_of(identity: DataIdentity) -> _Metadata:
    return typed(identity.facts, _Metadata, config.FILE_NAME, "data.facts")


def _other_arrays(stored: RunConfig, now: DataIdentity, train: Epochs) -> str | None:
    if stored.predates_manifests:
        first_batch = fit_data.identity_of_arrays(train.first.fields) if train.are_arrays else None
        return "arrays, or in other batches" if stored.data.train != first_batch else None
    if stored.data.train != now.train:
        return "data" if train.is_source else "arrays"
    both_validate = all(
        each.facts["arguments"].get("validation_data") for each in (stored.data, now)
    )
    return "arrays to validate on" if both_validate and stored.data.eval != now.eval else None


def _check_optimizer(before: _Metadata, after: _Metadata, stored: RunConfig, folder: Path) -> None:
    names = before.optimizer.keys() | after.optimizer.keys()
    if agreement.changed_versions(stored.versions) or stored.predates_manifests:
        # Settings may have been added since.
        names = before.optimizer.keys() & after.optimizer.keys()
    if before.first_iteration != after.first_iteration:
        # This process has trained on, and callbacks may have set the rates.
        names = {name for name in names if not name.startswith("learning_rate")}
    for name in sorted(names):
        if before.optimizer.get(name) != after.optimizer.get(name):
            raise UserError(
                f"{folder} holds a run whose optimizer had the {name} "
                f"{before.optimizer.get(name)}, and not {after.optimizer.get(name)}.",
                advice=ADVICE,
            )


def _describe_other(part: str, stored: RunConfig) -> str:
    what = {
        "model": "a run of a model that computes something else",
        "metrics": "a run with other metrics",
        "update": "a run with other frozen layers or constraints, or another kind of update",
        "schedule": "a run with another schedule for its learning rate",
    }.get(part, f"a run with another {part}")
    if changed := agreement.changed_versions(stored.versions):
        return f"{what}, unless the change of versions makes it look so ({', '.join(changed)})"
    return what


def _optimizer_settings(inventory: Inventory) -> dict[str, Any]:
    found = {}
    inner = [each for each in inventory.optimizers if not hasattr(each, "inner_optimizer")]
    for place, optimizer in enumerate(inner):
        try:
            settings = optimizer.get_config()
        except NotImplementedError:  # A schedule need not have one.
            settings = {name: value for name, value in vars(optimizer).items() if name[0] != "_"}
        numbers = {name: v for name, v in settings.items() if isinstance(v, int | float)}
        suffix = f" (optimizer {place + 1})" if place else ""
        for name, value in {"class": type(optimizer).__name__, **numbers}.items():
            found[name + suffix] = value
    return found


def _schedule_graph(inventory: Inventory, callbacks: Sequence[Any]) -> GraphDigest:
    """That of the optimizers' learning rates, with the code of any `LearningRateScheduler`."""

    def rates() -> list[tf.Tensor]:
        each = [tf.convert_to_tensor(optimizer.learning_rate) for optimizer in inventory.optimizers]
        return [tf.zeros([]), *each]

    graph = graphs.trace(rates).graph
    parts = ["schedule"] * len(graph.get_operations())
    in_graph = graph_digest.of_parts(graph, parts, inventory.variables)["schedule"]
    both = repr([in_graph.structure, *_python_schedules(callbacks)]).encode()
    return GraphDigest(f"{hashing.of_bytes(both):016x}", in_graph.arrays)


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
