"""Keras's batch norm as one op. Its own takes a dozen, each a pass over the feature maps."""

from typing import Any

import keras
import tensorflow as tf

from official.layers import device_side


def fuse(layer: keras.Layer) -> None:
    """Changes a worker's copy of a layer, if it is Keras's own batch norm."""
    if type(layer) is keras.layers.BatchNormalization and not getattr(layer, "renorm", False):
        object.__setattr__(layer, "__class__", _FusedBatchNormalization)


class _FusedBatchNormalization(keras.layers.BatchNormalization):
    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
        if not (training and self.trainable and mask is None and self._suits_the_op(inputs)):
            return super().call(inputs, training=training, mask=mask)
        _, height, width, channels = inputs.shape
        outputs, mean, unbiased_variance, *_ = tf.raw_ops.FusedBatchNormV3(
            x=inputs,
            scale=self.gamma.value if self.scale else tf.ones([channels]),
            offset=self.beta.value if self.center else tf.zeros([channels]),
            mean=tf.zeros([0]),
            variance=tf.zeros([0]),
            epsilon=self.epsilon,
        )
        count = device_side.size(inputs, 0, tf.float32) * (height * width)
        variance = unbiased_variance * ((count - 1) / count)  # Keras averages the biased one.
        for average, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            average.assign(average * self.momentum + value * (1 - self.momentum))
        return outputs

    def _suits_the_op(self, inputs: tf.Tensor) -> bool:
        """A single value for each channel would have no unbiased variance."""
        return (
            inputs.shape.rank == 4
            and self.axis in (-1, 3)
            and inputs.dtype == self.compute_dtype
            and (inputs.shape[1:3].num_elements() or 0) > 1
        )
