"""A plain Keras U-Net that finds the ink of digits in noise, on two workers.

    python examples/keras_unet.py

Only the call of `api.fit` differs from a script for one device.
"""

import argparse

import keras
import numpy as np
from keras import layers, ops

from official import api
from official.datasets import digits


def unet(widths: tuple[int, ...] = (8, 16, 32)) -> keras.Model:
    def block(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
            x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
        return x

    images = keras.Input([28, 28, 1])
    x = images
    skips = []
    for width in widths[:-1]:
        skips.append(block(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, widths[-1])
    for width in reversed(widths[:-1]):
        x = layers.Concatenate()([layers.UpSampling2D()(x), skips.pop()])
        x = block(x, width)
    return keras.Model(images, layers.Conv2D(1, 1, activation="sigmoid")(x))


def dice(masks: keras.KerasTensor, probabilities: keras.KerasTensor) -> keras.KerasTensor:
    """Over all pixels of the batch at once, so it is no mean of its parts' values."""
    masks = ops.ravel(masks)
    probabilities = ops.ravel(probabilities)
    overlap = ops.sum(masks * probabilities)
    return (2 * overlap + 1) / (ops.sum(masks) + ops.sum(probabilities) + 1)


def dice_loss(masks: keras.KerasTensor, probabilities: keras.KerasTensor) -> keras.KerasTensor:
    return 1 - dice(masks, probabilities)


def noisy_digits(split: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns images and masks, both float32 [examples, 28, 28, 1]."""
    ink = digits.read_splits()[split].images / 255
    noise = np.random.default_rng(0).normal(scale=0.5, size=ink.shape)
    return (ink + noise).astype(np.float32), (ink > 0.5).astype(np.float32)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    model = unet()
    model.compile(keras.optimizers.Adam(1e-2), dice_loss, metrics=[dice])
    best = keras.callbacks.ModelCheckpoint(
        "best.keras", "val_dice", save_best_only=True, mode="max"
    )
    history = api.fit(
        model,
        *noisy_digits("train"),
        batch_size=64,
        epochs=3,
        validation_data=noisy_digits("eval"),
        callbacks=[best],
        num_workers=2,
    )
    print(f"best.keras has a Dice of {max(history.history['val_dice']):.3f}")


if __name__ == "__main__":
    main()
