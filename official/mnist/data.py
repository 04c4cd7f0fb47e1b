"""Finds the digits: embedded, downloaded, the user's own, or synthetic."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from official.datasets import digits, download, folders, splits
from official.datasets.formats import idx
from official.datasets.source import ArraySource
from official.errors import UserError
from official.training.task import Data, Facts

from .settings import MnistSettings

HELD_OUT = 0.1
SHA256 = {
    "train-images-idx3-ubyte.gz": (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
    ),
    "train-labels-idx1-ubyte.gz": (
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
    ),
    "t10k-images-idx3-ubyte.gz": (
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
    ),
    "t10k-labels-idx1-ubyte.gz": (
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
    ),
}


def load(settings: MnistSettings, known: Facts | None) -> Data:
    description, found = _find(settings)
    classes = 1 + max(int(split.labels.max()) for split in found.values())
    images = next(iter(found.values())).images
    shape, is_light = list(images.shape[1:]), bool(images[:, 0, 0].mean() > 127.5)
    names = [str(i) for i in range(classes)]
    facts = known or {"class_names": names, "image_shape": shape, "light_background": is_light}
    if classes > len(facts["class_names"]) or shape != facts["image_shape"]:
        raise UserError(
            f"The run takes images of {facts['image_shape']} in {len(facts['class_names'])} "
            f"classes, but {description} has {shape} in {classes}. Use a new --model_dir."
        )
    sources = {name: ArraySource(image=s.images, label=s.labels) for name, s in found.items()}
    if "eval" in sources:
        return Data(sources.get("train"), sources["eval"], description, facts)
    data = Data(sources["train"], sources["train"], description, facts)
    return data.hold_out(*splits.at_random(found["train"].labels, HELD_OUT))


def prepare(images: tf.Tensor, facts: Facts) -> tf.Tensor:
    """Makes uint8 pictures look like the data: in size, in colour, and in their background."""
    images, shape = tf.cast(images, tf.float32), facts["image_shape"]
    if shape[2] == 1:
        images = tf.reduce_mean(images, axis=3, keepdims=True)
        corners = images[:, :1, :1] + images[:, :1, -1:] + images[:, -1:, :1] + images[:, -1:, -1:]
        images = tf.where((corners / 4 > 127.5) == facts["light_background"], images, 255 - images)
    images = tf.image.resize(images, shape[:2], antialias=True)
    return tf.ensure_shape(tf.broadcast_to(images, [tf.shape(images)[0], *shape]), [None, *shape])


def _find(settings: MnistSettings) -> tuple[str, dict[str, idx.Labelled]]:
    if settings.use_synthetic_data:
        random = np.random.RandomState(0)
        images = random.randint(0, 256, (12_800, 28, 28, 1), np.uint8)
        labels = np.arange(len(images), dtype=np.int32) % 10
        train, test = idx.Labelled(images, labels), idx.Labelled(images[:128], labels[:128])
        return "synthetic noise", {"train": train, "eval": test}
    if not settings.data_dir:
        return digits.DESCRIPTION, digits.read_splits()
    folder = Path(settings.data_dir)
    if settings.download:
        for name, sha256 in SHA256.items():
            download.fetch(settings.download_url, name, sha256, folder)
    if not (found := idx.read_splits(folders.existing(folder))):
        raise UserError(
            f"{folder} has neither IDX files, such as train-images-idx3-ubyte.gz, nor mnist.npz. "
            "Check --data_dir, or fetch MNIST with --download."
        )
    return str(folder), found
