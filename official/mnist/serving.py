"""How the trained model is used: for `--mode predict`, `api.load` and every export."""

import tensorflow as tf

from official.datasets import resampling
from official.training import ClassifierServing, Standalone

from . import standalone


class MnistServing(ClassifierServing):
    def preprocess(self, images: tf.Tensor) -> tf.Tensor:
        """Gives pictures the channels, the background and the size of the training data.

        Args:
            images: uint8 [examples, any height, any width, 1 or 3].

        Returns:
            float32 [examples, height, width, channels], between 0 and 255.
        """
        height, width, channels = self.facts["image_shape"]
        pixels = tf.cast(images, tf.float32)
        if channels == 1:
            pixels = tf.reduce_mean(pixels, axis=3, keepdims=True)
            top_corners = pixels[:, :1, :1] + pixels[:, :1, -1:]
            bottom_corners = pixels[:, -1:, :1] + pixels[:, -1:, -1:]
            is_light = (top_corners + bottom_corners) / 4 > standalone.MID_GREY
            pixels = tf.where(is_light == self.facts["light_background"], pixels, 255 - pixels)
        pixels = resampling.resize(pixels, [height, width], "bilinear")
        pixels += tf.zeros([channels])  # If the model takes colour, this repeats a grey channel.
        return tf.ensure_shape(pixels, [None, height, width, channels])

    def standalone(self) -> Standalone:
        height, width, channels = self.facts["image_shape"]
        parameters = {
            "channels": "grey" if channels == 1 else "RGB",
            "background": "light" if self.facts["light_background"] else "dark",
            "resize": [height, width],
        }
        return Standalone(standalone, parameters)
