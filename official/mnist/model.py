"""Two 5x5 convolutions with pooling, a dense layer and dropout: 3,274,634 parameters for MNIST."""

from collections.abc import Sequence

import keras
from keras import layers

from official.layers import Conv2D, Dropout


def build(
    shape: Sequence[int] = (28, 28, 1), classes: int = 10, dropout: float = 0.4
) -> keras.Model:
    """Builds the network. Checkpoints store weights under the layers' names.

    Args:
        shape: The height, width and channels of an image.
        classes: The number of classes.
        dropout: The rate of dropout before the last layer.

    Returns:
        A model from pixels [examples, height, width, channels], between 0 and 255, to float32
        logits [examples, classes].
    """
    return keras.Sequential(
        [
            keras.Input(shape),
            layers.Rescaling(1 / 255),
            # This is Keras's Conv2D with padding="same", made fast for a single image on a CPU.
            Conv2D(filters=32, kernel_size=5, activation="relu", name="conv1"),
            layers.MaxPooling2D(pool_size=2, padding="same"),
            Conv2D(filters=64, kernel_size=5, activation="relu", name="conv2"),
            layers.MaxPooling2D(pool_size=2, padding="same"),
            layers.Flatten(),
            layers.Dense(1024, activation="relu", name="hidden"),
            # Unlike Keras's, this Dropout gives an example the same mask however a batch is split.
            Dropout(dropout),
            # The logits stay float32 under a 16-bit --dtype, so that the loss is accurate.
            layers.Dense(classes, name="logits", dtype="float32"),
        ],
        name="mnist",
    )
