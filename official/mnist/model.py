"""Two 5x5 convolutions with pooling, a dense layer and dropout: 3,274,634 parameters for MNIST."""

from collections.abc import Sequence

import keras
from keras import layers

from official.layers.convolution import Conv2D
from official.layers.keyed import Dropout


def build(
    shape: Sequence[int] = (28, 28, 1), classes: int = 10, dropout: float = 0.4
) -> keras.Model:
    """Returns a model from pixels between 0 and 255 to logits."""
    return keras.Sequential(
        [
            keras.Input(shape),
            layers.Rescaling(1 / 255),
            Conv2D(32, 5, activation="relu", name="conv1"),
            layers.MaxPooling2D(padding="same"),
            Conv2D(64, 5, activation="relu", name="conv2"),
            layers.MaxPooling2D(padding="same"),
            layers.Flatten(),
            layers.Dense(1024, activation="relu", name="hidden"),
            Dropout(dropout),
            layers.Dense(classes, name="logits", dtype="float32"),
        ],
        name="mnist",
    )
