"""A plain Keras GAN with its own `train_step`, which learns to draw digits on two workers.

    python examples/keras_gan.py

Only the call of `api.fit` differs from a script for one device.
"""

import argparse

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from official import api
from official.datasets import digits

CODE_SIZE = 64


def make_generator() -> keras.Model:
    """From codes to images [28, 28, 1], with values from 0 to 1."""
    return keras.Sequential(
        [
            keras.Input([CODE_SIZE]),
            layers.Dense(7 * 7 * 64, use_bias=False),
            layers.Reshape([7, 7, 64]),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.Conv2DTranspose(32, 4, strides=2, padding="same", use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.Conv2DTranspose(1, 4, strides=2, padding="same", activation="sigmoid"),
        ]
    )


def make_discriminator() -> keras.Model:
    """From images to the logit of their being real."""
    return keras.Sequential(
        [
            keras.Input([28, 28, 1]),
            layers.Conv2D(32, 4, strides=2, padding="same"),
            layers.LeakyReLU(0.2),
            layers.Conv2D(64, 4, strides=2, padding="same"),
            layers.LeakyReLU(0.2),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(1),
        ]
    )


class GAN(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.generator = make_generator()
        self.discriminator = make_discriminator()
        self.generator_optimizer = keras.optimizers.Adam(1e-3, beta_1=0.5)
        self.discriminator_optimizer = keras.optimizers.Adam(1e-3, beta_1=0.5)
        self.seeds = keras.random.SeedGenerator()
        self.cross_entropy = keras.losses.BinaryCrossentropy(from_logits=True)

    def generate(self, count: int, training: bool = False) -> tf.Tensor:
        codes = keras.random.normal([count, CODE_SIZE], seed=self.seeds)
        return self.generator(codes, training=training)

    def train_step(self, real: tf.Tensor) -> dict[str, tf.Tensor]:
        count = ops.shape(real)[0]
        ones, zeros = ops.ones([count, 1]), ops.zeros([count, 1])

        images = ops.concatenate([real, self.generate(count, training=True)])
        with tf.GradientTape() as tape:
            logits = self.discriminator(images, training=True)
            discriminator_loss = self.cross_entropy(ops.concatenate([ones, zeros]), logits)
        weights = self.discriminator.trainable_weights
        self.discriminator_optimizer.apply(tape.gradient(discriminator_loss, weights), weights)

        with tf.GradientTape() as tape:
            logits = self.discriminator(self.generate(count, training=True), training=True)
            generator_loss = self.cross_entropy(ones, logits)
        weights = self.generator.trainable_weights
        self.generator_optimizer.apply(tape.gradient(generator_loss, weights), weights)
        return {"discriminator_loss": discriminator_loss, "generator_loss": generator_loss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs

    keras.utils.set_random_seed(0)
    gan = GAN()
    gan.compile()
    images = digits.read_splits()["train"].images / np.float32(255)
    api.fit(gan, images, batch_size=64, epochs=epochs, verbose=2, num_workers=2)

    samples = np.reshape(gan.generate(64), [4, 16, 28, 28])
    sheet = samples.transpose(0, 2, 1, 3).reshape(4 * 28, 16 * 28, 1)
    keras.utils.save_img("gan.png", sheet)
    print("The samples are in gan.png")


if __name__ == "__main__":
    main()
