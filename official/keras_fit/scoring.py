"""What Keras's `train_step` computes before the gradient, with no variable changed."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from official.datasets.source import Batch
from official.internals import keras_hooks
from official.training import stock_layers


class Pass(stock_layers.Scope):
    """A forward pass and its scores. Call its methods inside `with`, and `call` first.

    Args:
        model: A compiled model.
        data: (x, y, sample_weight) of a micro-batch.
        keys: int64 [examples, 2], for its random layers.
    """

    def __init__(self, model: keras.Model, data: Any, keys: tf.Tensor) -> None:
        self.metric_variables = metric_variables(model)
        super().__init__(model, keys, [*model.non_trainable_variables, *self.metric_variables])
        self._model = model
        self.x, self.y, self.sample_weight = data
        self.outputs: Any = None
        # The metrics' states before this pass. In a worker they are those of an epoch's start.
        self.starts = [tf.identity(keras_hooks.backing_variable(v)) for v in self.metric_variables]
        for variable, start in zip(self.metric_variables, self.starts, strict=True):
            self.add_update((variable, start))

    def call(self, training: bool) -> None:
        self.outputs = keras_hooks.call_model(self._model, self.x, training)

    def own_losses(self) -> list[tf.Tensor]:
        """Those of `add_loss` and regularizers, unless the model's `compute_loss` sees to them."""
        losses = [] if computes_own_loss(self._model) else self._model.losses
        return [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in losses]

    def compiled_loss(self, training: bool) -> tf.Tensor:
        model, y, weights = self._model, self.y, self.sample_weight
        with keras_hooks.unscaled_losses():
            if computes_own_loss(model):
                loss = keras_hooks.compute_loss(model, self.x, y, self.outputs, weights, training)
            else:
                loss = keras_hooks.compiled_loss(model, y, self.outputs, weights)
        return tf.reduce_sum(tf.cast(0 if loss is None else loss, tf.float32))

    def update_metrics(self) -> None:
        self._model.compute_metrics(self.x, self.y, self.outputs, self.sample_weight)

    def metric_states(self) -> list[tf.Tensor]:
        return [self.get_current_value(variable) for variable in self.metric_variables]

    def metric_increments(self) -> list[tf.Tensor]:
        """What this pass has added to each metric's variable, as float64 vectors."""
        return [
            tf.reshape(tf.cast(state, tf.float64) - tf.cast(start, tf.float64), [-1])
            for state, start in zip(self.metric_states(), self.starts, strict=True)
        ]

    def weight_updates(self) -> list[tuple[keras.Variable, tf.Tensor]]:
        """The new values of the model's own variables, such as batch norm's averages."""
        of_metrics = set(map(id, self.metric_variables))
        return [update for key, update in self.updates.items() if key not in of_metrics]


def computes_own_loss(model: keras.Model) -> bool:
    return overrides(model, "compute_loss")


def overrides(model: keras.Model, method: str) -> bool:
    own = getattr(model, method)
    return getattr(own, "__func__", own) is not getattr(keras.Model, method)


def metrics_of(model: keras.Model) -> list[keras.Metric]:
    """Each metric once, with the list that `compile` makes opened up."""
    found = [part for metric in model.metrics for part in keras_hooks.metrics_within(metric)]
    return list({id(metric): metric for metric in found}.values())


def metric_variables(model: keras.Model) -> list[keras.Variable]:
    return list({id(v): v for metric in metrics_of(model) for v in metric.variables}.values())


@dataclasses.dataclass(frozen=True)
class OutputNest:
    """Turns a model's nest of outputs, with their masks and logits, into flat fields and back."""

    structure: Any

    @classmethod
    def of(cls, outputs: Any) -> "OutputNest":
        return cls(keras.tree.map_structure(lambda _: 0, outputs))

    def flatten(self, outputs: Any) -> Batch:
        fields = {}
        for index, output in enumerate(keras.tree.flatten(outputs)):
            fields[f"output/{index}"] = output
            for name, attached in keras_hooks.attachments(output).items():
                fields[f"{name}/{index}"] = attached
        return fields

    def restore(self, fields: Mapping[str, Any]) -> Any:
        outputs = []
        for index in range(len(keras.tree.flatten(self.structure))):
            outputs.append(fields[f"output/{index}"])
            for name in keras_hooks.ATTACHMENTS:
                if tf.is_tensor(attached := fields.get(f"{name}/{index}")):
                    keras_hooks.attach(outputs[-1], name, attached)
        return keras.tree.pack_sequence_as(self.structure, outputs)
