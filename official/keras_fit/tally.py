"""Adds the workers' sums to the model's own metrics, whose results are the callbacks' logs."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official.datasets.source import Batch, Rows
from official.internals import keras_hooks, tf_hooks
from official.keras_fit import batches, scoring
from official.keras_fit.batches import GlobalBatch
from official.keras_fit.examination import Treatment
from official.training import graphs

Part = dict[str, Any]  # Of a batch, any of: "loss" and "increments", as `KerasTask` has, "outputs".


def joined_outputs(parts: Sequence[Part]) -> Rows:
    outputs = [part["outputs"] for part in parts if part.get("outputs")]
    return {name: np.concatenate([fields[name] for fields in outputs]) for name in outputs[0]}


class Tally:
    """For the batches of one purpose."""

    def __init__(
        self,
        model: keras.Model,
        treatment: Treatment,
        output_nest: scoring.OutputNest,
        training: bool,
    ) -> None:
        self._model = model
        self._treatment = treatment
        self._output_nest = output_nest
        self._training = training
        self._variables = scoring.metric_variables(model)
        self._sizes = [math.prod(variable.shape) for variable in self._variables]
        self._logs: Any = None  # The structure of the results.
        self._add_sums = graphs.trace(self._add, tf.TensorSpec([2 + sum(self._sizes)], tf.float64))
        # That pass of Grappler would make sums whose order depends on timing.
        self._in_order = tf_hooks.call_options(arithmetic_optimization="OFF")
        self._score_whole = tf.function(self._score, autograph=False, reduce_retracing=True)

    def add(self, batch: GlobalBatch, parts: Sequence[Part]) -> dict[str, Any]:
        """Returns the logs so far, after a batch whose parts have come from all workers."""
        sums = [np.append(part["loss"], part["increments"]) for part in parts if "loss" in part]
        figures = sum(sums) / batch.size
        if self._treatment.gathers_outputs:
            with tf_hooks.calling_with(self._in_order):
                figures += self._score_whole(batch.fields, joined_outputs(parts)).numpy()
        results = self._add_sums(tf.constant(np.append(batch.size, figures)))
        return dict(zip(self._logs, map(_as_in_logs, results), strict=True))

    def _score(self, fields: Batch, outputs: Batch) -> tf.Tensor:
        """Does what was left to the whole batch. Returns what the loss adds to the figures."""
        x, y, sample_weight = data = batches.unpack(self._treatment.structure, fields)
        outputs = self._output_nest.restore(outputs)
        if self._treatment.gathers_metrics:
            self._model.compute_metrics(x, y, outputs, sample_weight)
        with scoring.Pass(self._model, data, tf.zeros([1, 2], tf.int64)) as run:
            run.outputs = outputs
            loss = run.compiled_loss(self._training) if self._treatment.gathers_loss else 0.0
        return tf.concat([tf.cast([loss], tf.float64), *run.metric_increments()], axis=0)

    def _add(self, figures: tf.Tensor) -> list[tf.Tensor]:
        size, loss, *parts = tf.split(figures, [1, 1, *self._sizes])
        increments = dict(zip(map(id, self._variables), parts, strict=True))
        total_loss, *by_output = keras_hooks.loss_trackers(self._model)
        increments |= {id(total_loss.total): loss * size, id(total_loss.count): size}
        for tracker in by_output:  # Keras itself counts a short batch as one example here.
            mean = tf.math.divide_no_nan(
                increments[id(tracker.total)], increments[id(tracker.count)]
            )
            increments |= {id(tracker.total): mean * size, id(tracker.count): size}
        for variable in self._variables:
            increment = tf.reshape(increments[id(variable)], variable.shape)
            is_float = tf.as_dtype(variable.dtype).is_floating
            variable.assign_add(
                tf.cast(increment if is_float else tf.round(increment), variable.dtype)
            )
        self._logs = _flat(self._model.get_metrics_result())
        return [tf.convert_to_tensor(result) for result in self._logs.values()]


def _flat(results: dict[str, Any]) -> dict[str, Any]:
    """A metric may have several results by name."""
    flat: dict[str, Any] = {}
    for name, result in results.items():
        flat |= _flat(result) if isinstance(result, dict) else {name: result}
    return flat


def _as_in_logs(result: tf.Tensor) -> Any:
    array = result.numpy()
    return array if array.ndim else float(array)
