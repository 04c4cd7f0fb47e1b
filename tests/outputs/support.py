"""A toy that writes every kind of output."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from official.resnet.settings import ResNetSettings
from official.resnet.task import ResNetTask
from official.training.drawing import Drawing
from tests.support.toy import regression, source, toy


def grey(value):
    return Image.new("RGB", (8, 8), (int(abs(value) * 20) % 256,) * 3)


def predict(task, file, save):
    w = float(task.model.w)
    yield {"w": w, "picture": save(grey(w), "grey.png")}


def endpoints(task):
    return {"serve": (lambda x: x * task.model.w, [tf.TensorSpec([])])}


def writer(held_out=(1, 2)):
    """An epoch has two steps."""
    return toy(
        regression,
        source(x=np.arange(8)),
        source(x=held_out),
        predict=predict,
        endpoints=endpoints,
        pictures=lambda task: {"w": np.asarray(grey(float(task.model.w)))},
        draw_example=classmethod(lambda _, example, facts: Drawing(grey(example["x"]), "x", {})),
        input_suffixes=(".txt",),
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
