"""Batch norm whose statistics do not depend on how the batch is split over devices."""

from typing import Any

import keras
import tensorflow as tf

from official.arithmetic import ceil_div
from official.layers import context, device_side, stock

__all__ = ["BatchNorm"]


@keras.saving.register_keras_serializable("official")
class BatchNorm(keras.layers.Layer):
    """Normalizes [examples, ..., channels] over fixed groups of the global batch.

    A micro-batch holds whole groups, so this needs no communication. The step sums the groups'
    statistics with the gradients, and moves the averages once. When it is not trainable it uses
    those averages in training too.

    Args:
        momentum: The part of the moving averages that a step keeps. A run's first steps keep less.
        epsilon: Added to the variance.
        initial_scale: The first value of gamma.
    """

    def __init__(
        self, momentum: float = 0.9, epsilon: float = 1e-5, initial_scale: float = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.momentum, self.epsilon, self.initial_scale = momentum, epsilon, initial_scale

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        def add(name: str, value: float, trainable: bool) -> keras.Variable:
            start = keras.initializers.Constant(value)
            return self.add_weight(
                input_shape[-1:], start, trainable=trainable, autocast=False, name=name
            )

        self.gamma, self.beta = add("gamma", self.initial_scale, True), add("beta", 0, True)
        self.moving_mean = add("moving_mean", 0, False)
        self.moving_variance = add("moving_variance", 1, False)

    def scale_and_offset(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The layer in inference, as a scale and an offset for each channel."""
        scale = self.gamma * tf.math.rsqrt(self.moving_variance + self.epsilon)
        return scale, self.beta - self.moving_mean * scale

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not (training and self.trainable):
            scale, offset = (tf.cast(part, inputs.dtype) for part in self.scale_and_offset())
            return inputs * scale + offset
        current = context.current()
        if current.sync:
            return self._over_all_replicas(inputs)
        group_size, max_examples = current.group_size, current.max_examples
        if group_size is None:
            raise ValueError(
                "A model with BatchNorm needs settings that derive from BatchNormFlags, or "
                "`batch_norm=True` in `api.supervised`."
            )
        if max_examples is None or max_examples <= group_size:
            return self._over_group(inputs)
        # A short micro-batch leaves its last groups short or empty.
        num_groups = ceil_div(max_examples, group_size)
        bounds = tf.minimum(tf.range(num_groups + 1) * group_size, tf.shape(inputs)[0])
        groups = tf.split(inputs, bounds[1:] - bounds[:-1], num=num_groups)
        return tf.ensure_shape(tf.concat([self._over_group(g) for g in groups], 0), inputs.shape)

    def _over_group(self, inputs: tf.Tensor) -> tf.Tensor:
        is_image = inputs.shape.rank == 4
        images = inputs if is_image else tf.reshape(inputs, [-1, 1, 1, inputs.shape[-1]])
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            images, self.gamma, self.beta, epsilon=self.epsilon
        )
        if images.shape[1:3].num_elements() in (None, 1):
            # cuDNN divides by one less than the number of values, and so gives NaN for one.
            values = device_side.size(images, 0, tf.float32)
            for axis in (1, 2):
                values *= device_side.size(images, axis, tf.float32)
            variance = tf.where(values > 1, variance, 0.0)
        self._add_to_averages(inputs, mean, variance)
        return outputs if is_image else tf.reshape(outputs, tf.shape(inputs))

    def _over_all_replicas(self, inputs: tf.Tensor) -> tf.Tensor:
        """Sums are weighted by their counts, so local batches may be uneven or empty."""
        # About the moving mean, the squares lose less to rounding.
        shifted = tf.cast(inputs, tf.float32) - self.moving_mean
        rows = tf.reshape(shifted, [-1, inputs.shape[-1]])
        count = tf.fill(rows.shape[1:], tf.cast(tf.shape(rows)[0], tf.float32))
        local = tf.stack([count, tf.reduce_sum(rows, 0), tf.reduce_sum(tf.square(rows), 0)])
        local *= context.current().weight
        count, total, squares = tf.unstack(
            tf.distribute.get_replica_context().all_reduce("SUM", local)
        )
        mean = total / count
        variance = tf.maximum(squares / count - tf.square(mean), 0)
        unbiased = variance * count / tf.maximum(count - 1, 1)
        self._add_to_averages(inputs, mean + self.moving_mean, unbiased)
        outputs = tf.nn.batch_normalization(
            shifted, mean, variance, self.beta, self.gamma, self.epsilon
        )
        return tf.cast(outputs, inputs.dtype)

    def _add_to_averages(self, inputs: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor) -> None:
        examples = device_side.size(inputs, 0, tf.float32)
        for variable, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            context.current().add_to_average(variable, self.momentum, value, examples)

    def as_stock(self, inputs: keras.KerasTensor, name: str | None = None) -> keras.KerasTensor:
        layer = keras.layers.BatchNormalization(
            momentum=self.momentum,
            epsilon=self.epsilon,
            trainable=self.trainable,
            name=name or self.name,
        )
        weights = [self.gamma, self.beta, self.moving_mean, self.moving_variance]
        return stock.apply(layer, weights, inputs)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("momentum", "epsilon", "initial_scale")}
        return {**super().get_config(), **own}
