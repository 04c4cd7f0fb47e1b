"""How the trained model is used: for `--mode predict`, `api.load` and every export."""

import tensorflow as tf

from official.training import ClassifierServing, MultiLabelServing, Standalone

from . import preprocessing, standalone


class ResNetServing(ClassifierServing):
    def preprocess(self, images: tf.Tensor) -> tf.Tensor:
        """From uint8 [examples, any height, any width, 1 or 3] to the square of evaluation."""
        return preprocessing.resize_and_crop_centre(images, self.settings)

    def standalone(self) -> Standalone:
        return Standalone(standalone, preprocessing.describe(self.settings))


class MultiLabelResNetServing(ResNetServing, MultiLabelServing):
    def standalone(self) -> Standalone:
        return Standalone(
            standalone, {**preprocessing.describe(self.settings), "multi_label": True}
        )
