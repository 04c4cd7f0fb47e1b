"""A toy that writes every kind of output."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from official.resnet.settings import ResNetSettings
from official.resnet.task import ResNetTask
from official.training import Drawing, Serving
from tests.support.toy import regression, source, toy


def grey(value):
    return Image.new("RGB", (8, 8), (int(abs(value) * 20) % 256,) * 3)


class TimesW(Serving):
    input = tf.TensorSpec([None])
    input_suffixes = (".txt",)

    def read(self, source):
        return np.ones([], np.float32) if isinstance(source, Path) else source

    def infer(self, inputs):
        return {"w": inputs * self.task.model.w}

    def report(self, array, outputs, save):
        w = float(outputs["w"])
        return {"w": w, "picture": save(grey(w), "grey.png")}


def writer(held_out=(1, 2)):
    """An epoch has two steps."""
    return toy(
        regression,
        source(x=np.arange(8)),
        source(x=held_out),
        serving=lambda task: TimesW(task),
        pictures=lambda task: {"w": np.asarray(grey(float(task.model.w)))},
        draw_example=classmethod(lambda _, example, facts: Drawing(grey(example["x"]), "x", {})),
    )


class OneLayer(ResNetTask):
    """It reads images as the ResNet does, and is built at once."""

    def build_model(self):
        size, classes = self.settings.image_size, len(self.data.facts["class_names"])
        head = keras.layers.Conv2D(classes, size)
        return keras.Sequential([keras.Input([size, size, 3]), head, keras.layers.Flatten()])


CLASSIFIER = ResNetSettings, OneLayer


def write_inputs():
    Path("inputs").mkdir()
    for name in "ab":
        Path(f"inputs/{name}.txt").touch()


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder): path.read_bytes() for path in files}
