"""Folders of dark and light images, and a classifier that learns them in a few steps."""

from pathlib import Path

import keras
import numpy as np

from official.resnet.settings import ResNetSettings
from official.resnet.task import ResNetTask
from official.run import manifest
from tests.datasets.writers import noise, save
from tests.support import run

FLAGS = "--image_size 8 -bs 8 -te 3 -lr 0.1 --optimizer adam --noaugment --deterministic"


class ShadeTask(ResNetTask):
    """ResNet's data, loss and --pretrained, around a network that is traced in no time."""

    def build_model(self):
        images = keras.Input([8, 8, 3])
        colours = keras.layers.GlobalAveragePooling2D()(images / 64 - 2)
        classes = len(self.data.facts["class_names"])
        head = keras.layers.Dense(classes, kernel_initializer="zeros", name="head")
        return keras.Model(images, head(colours))


SHADES = ResNetSettings, ShadeTask


def shade(name, seed):
    return noise(seed, side=8) // 4 + np.uint8(192 * (name == "light"))


def write_shades(folder, count, start=0, suffix="bmp"):
    """`count` images of each class. All BMP files have one size, so only contents differ."""
    for name in ("dark", "light"):
        for number in range(start, start + count):
            save(f"{folder}/{name}/{number}.{suffix}", shade(name, number))


def train(*flags, folder="run", data="data"):
    return run(SHADES, FLAGS, "--data_dir", data, "--model_dir", folder, *flags)


def evaluate(*flags, folder="run"):
    return run(SHADES, "--mode eval --model_dir", folder, *flags)


def names_in(split, folder="run"):
    return sorted(manifest.read(Path(folder)).of(split).names)
