"""A worker's copy of the user's model and optimizer, in the forms that our step takes."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.datasets.source import Batch
from official.internals import keras_hooks
from official.keras_fit import batches, fused_norm, scoring
from official.keras_fit.examination import Treatment
from official.keras_fit.settings import FitSettings
from official.layers import context, device_side
from official.training import stock_layers
from official.training.coupled_step import CoupledTask
from official.training.linearity import Kind, times_examples
from official.training.optimizer import fuse
from official.training.state import Progress
from official.training.task import Data, Facts, Outputs

_GRADIENT = "gradient of {}"


class KerasTask(CoupledTask):
    """Besides those of x, y and the sample weights, its batches have these fields.

    `id` [examples]: The row in the global batch.
    `key` [examples, 2]: As in every task.
    `batch_size` [examples]: That of the global batch.
    """

    def __init__(self, settings: FitSettings, model: keras.Model, treatment: Treatment) -> None:
        self._copy = model
        self.treatment = treatment
        self._output_nest = scoring.OutputNest(None)
        super().__init__(settings, Data())

    @classmethod
    def load_data(cls, settings: FitSettings, known: Facts | None) -> Data:
        return Data()  # The user's process sends it.

    def build_model(self) -> keras.Model:
        for layer in keras_hooks.all_layers(self._copy):
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.synchronized = False  # Its micro-batch is the whole batch.
                fused_norm.fuse(layer)
        return self._copy

    def forward(self, batch: Batch, training: bool) -> Outputs:
        """Returns this micro-batch's parts of the batch's figures, times the batch size.

        Returns:
            The loss "model", and as "increments" one vector with what the batch adds to each
            variable of the metrics. What is gathered is left out of both. In its place, the
            outputs are the records.
        """
        treatment = self.treatment
        with self._pass(batch, training) as run:
            compiled = tf.zeros([]) if treatment.gathers_loss else run.compiled_loss(training)
            losses = [compiled, *run.own_losses()]
            if not treatment.gathers_metrics:
                run.update_metrics()
        examples = device_side.size(batch["id"], 0, tf.float32)
        batch_size = batch["batch_size"][0]
        if training:
            stock_layers.average(run.weight_updates(), examples)

        def parts(figures: list[tf.Tensor], kinds: list[str]) -> list[tf.Tensor]:
            pairs = zip(figures, map(Kind, kinds), strict=True)
            return [times_examples(figure, kind, examples, batch_size) for figure, kind in pairs]

        loss = tf.add_n(parts(losses, treatment.loss_kinds))
        increments = tf.concat(parts(run.metric_increments(), treatment.metric_kinds), axis=0)
        outputs = self._output_nest.flatten(run.outputs)
        if treatment.gathers_loss and training:
            loss += batch_size * _with_gradients(outputs, batch)
        records = outputs if treatment.gathers_outputs else {}
        return Outputs({"model": loss}, {"increments": increments}, records)

    def outputs(self, batch: Batch, training: bool) -> Batch:
        with self._pass(batch, training) as run:
            return self._output_nest.flatten(run.outputs)

    def loss_inputs(self, share: Batch, outputs: Batch) -> Batch:
        if not self.treatment.gathers_loss:
            return {}
        targets = filter(None, tf.nest.flatten(self.treatment.structure[1:]))
        return outputs | {name: share[name] for name in targets}

    def output_gradients(self, whole: Batch) -> Batch:
        y, sample_weight = batches.unpack(self.treatment.structure[1:], whole)
        outputs = {
            name: values
            for name, values in whole.items()
            if name.startswith(("output/", "logits/")) and values.dtype.is_floating
        }
        run = scoring.Pass(self.model, (None, y, sample_weight), tf.zeros([1, 2], tf.int64))
        with run, tf.GradientTape() as tape:
            # In 16 bits these gradients would vanish, as the loss is scaled only later.
            outputs = {name: tf.cast(values, tf.float32) for name, values in outputs.items()}
            tape.watch(outputs)
            run.outputs = self._output_nest.restore(whole | outputs)
            loss = run.compiled_loss(training=True)
        gradients = tape.gradient(loss, outputs)
        return {
            # A loss that is not finite must end the run, whatever its gradient is.
            _GRADIENT.format(name): tf.ensure_shape(gradient + (loss - loss), whole[name].shape)
            for name, gradient in gradients.items()
            if gradient is not None
        }

    def summarize(
        self, metrics: Mapping[str, np.ndarray], examples: int, records: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        """For the audit only. Keras's own metrics give the figures, in the user's process."""
        return {"sum of the metrics' states": float(metrics["increments"].sum()) / examples**2}

    def _pass(self, batch: Batch, training: bool) -> scoring.Pass:
        run = scoring.Pass(
            self.model, batches.unpack(self.treatment.structure, batch), batch["key"]
        )
        if training:  # Our own batch norm takes the micro-batch, as Keras's does.
            context.current().group_size = context.current().max_examples
        with run, keras_hooks.unscaled_losses():
            run.call(training)
        self._output_nest = scoring.OutputNest.of(run.outputs)
        return run


def _with_gradients(outputs: Batch, batch: Batch) -> tf.Tensor:
    """A zero whose gradient for each output is the one that `batch` has for it."""
    products = [
        tf.reduce_sum(tf.cast(values, tf.float32) * batch[_GRADIENT.format(name)])
        for name, values in outputs.items()
        if _GRADIENT.format(name) in batch
    ]
    total = tf.add_n([0.0, *products])
    return total - tf.stop_gradient(total)


class KerasOptimizer:
    """The model's own optimizer. The loop scales the loss in place of a `LossScaleOptimizer`."""

    def __init__(self, model: keras.Model) -> None:
        self._variables = model.trainable_variables
        is_scaling = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        self.scaler = model.optimizer if is_scaling else None
        self._optimizer = model.optimizer.inner_optimizer if is_scaling else model.optimizer
        self._optimizer.loss_scale_factor = None  # The gradients come unscaled.
        keras_hooks.drop_all_reduce(self._optimizer)
        fuse(self._optimizer)

    def on_first_replica(self) -> contextlib.AbstractContextManager[None]:
        return keras_hooks.updating_first_replica([self._optimizer])

    def set_rate(self, rate: tf.Tensor) -> None:
        """The optimizer has its own."""

    def apply(self, gradients: Sequence[tf.Tensor], unused: Collection[int] = ()) -> None:
        known = [None if index in unused else g for index, g in enumerate(gradients)]
        self._optimizer.apply(known, self._variables)

    def load_scale(self, progress: Progress) -> None:
        if self.scaler:
            progress.loss_scale = float(self.scaler.dynamic_scale.numpy())
            progress.steps_at_scale = int(self.scaler.step_counter.numpy())

    def store_scale(self, progress: Progress) -> None:
        if self.scaler:
            self.scaler.dynamic_scale.assign(progress.loss_scale)
            self.scaler.step_counter.assign(progress.steps_at_scale)
