"""All variables that a call's steps use, by names that are the same in every process."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from official.internals import keras_hooks
from official.keras_fit import guard
from official.keras_fit.batches import GlobalBatch
from official.keras_fit.graph_parts import GraphParts
from official.keras_fit.settings import FitSettings
from official.keras_fit.tracing import Purpose, TracedStep


class Inventory:
    """Traces each step under the default flags, so that nothing here depends on those of the call.

    Args:
        model: The user's own. Tracing makes the variables that it still lacks.
        first_batches: For each purpose.
        random_state: As `Draws` takes it.

    Attributes:
        variables: Keras numbers its layers through the whole process, so each goes by its owner
            and its place there, as in "optimizer_0/3".
        optimizers: Those that the steps use.
    """

    def __init__(
        self,
        model: keras.Model,
        first_batches: Mapping[Purpose, GlobalBatch],
        random_state: tf.Variable,
    ) -> None:
        self._model = model
        self._first_batches = first_batches
        self._random_state = random_state
        self._traces: dict[str, tuple[TracedStep, GraphParts]] = {}
        traced = [self.trace(purpose)[0] for purpose in first_batches]
        self.optimizers = [optimizer for step in traced for optimizer in step.optimizers]

        owned = {"model": model.variables, "metrics": model.metrics_variables}
        owned |= {f"optimizer_{n}": each.variables for n, each in enumerate(self.optimizers)}
        groups = {owner: list(map(backing, group)) for owner, group in owned.items()}
        groups["other"] = [variable for step in traced for variable in _used_by(step)]
        self.variables = {"random_state": random_state}
        seen = {id(random_state), id(guard.all_finite())}
        for owner, group in groups.items():
            new = {id(variable): variable for variable in group if id(variable) not in seen}
            self.variables |= {f"{owner}/{place}": each for place, each in enumerate(new.values())}
            seen |= new.keys()

    def trace(
        self, purpose: Purpose, shapes: Mapping[str, list[int]] | None = None
    ) -> tuple[TracedStep, GraphParts]:
        """For fields of these shapes, or of those in the first batch."""
        batch = self._first_batches[purpose]
        shapes = shapes or {name: list(array.shape) for name, array in batch.fields.items()}
        if (key := repr([purpose, shapes])) not in self._traces:
            specs = {
                name: tf.TensorSpec(shapes[name], tf.as_dtype(array.dtype))
                for name, array in batch.fields.items()
            }
            parts = GraphParts()
            with parts.noting(self._model):
                step = TracedStep(
                    self._model, purpose, batch.structure, specs, FitSettings(), self._random_state
                )
            self._traces[key] = step, parts
        return self._traces[key]


def backing(variable: keras.Variable | tf.Variable) -> tf.Variable:
    is_keras = isinstance(variable, keras.Variable)
    return keras_hooks.backing_variable(variable) if is_keras else variable


def _used_by(step: TracedStep) -> list[tf.Variable]:
    """In the order in which the step first uses them."""
    return [step.variables[id(each)] for each in step.captured if id(each) in step.variables]
