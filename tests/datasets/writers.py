"""Writes small data sets in the formats that the readers take, and watches them being read."""

import contextlib
import struct
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf
from PIL import Image
from tensorflow.python.ops import script_ops

from official.datasets import pipeline


@contextlib.contextmanager
def python_calls():
    """Yields a list that gets an entry whenever a running graph calls any Python function."""
    calls = []
    call = script_ops.FuncRegistry.__call__

    def record(registry, token, *arguments):
        calls.append(token)
        return call(registry, token, *arguments)

    with mock.patch.object(script_ops.FuncRegistry, "__call__", record):
        yield calls


def read_in_graph(source, ids=None):
    """Returns examples as `tf.data` makes them, each with its id as its key."""

    @tf.autograph.experimental.do_not_convert
    def read(index):
        return source.example(index, tf.stack([index, index]))

    ids = np.int64(range(len(source)) if ids is None else ids)
    examples = tf.data.Dataset.from_tensor_slices(ids).map(read).with_options(pipeline.options())
    return list(examples.as_numpy_iterator())


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx_set(folder, name="{split}-{kind}-idx{rank}-ubyte", test="t10k", pack=bytes, size=28):
    """Writes 20 and 10 images, and returns the training ones."""
    folder.mkdir(parents=True, exist_ok=True)
    images = np.random.RandomState(0).randint(0, 256, (30, size, size), np.uint8)
    for split, part in (("train", images[:20]), (test, images[20:])):
        for kind, array in (("images", part), ("labels", np.uint8(range(len(part))) % 10)):
            path = folder / name.format(split=split, kind=kind, rank=array.ndim)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(pack(idx_bytes(array)))
    return images[:20]


def save(path, pixels, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def noise(seed=0, side=16):
    return np.random.RandomState(seed).randint(0, 256, (side, side, 3), np.uint8)


def bands(*values, dtype=np.uint8, width=4, height=16):
    """Upright bands of equal width, in these greys or colours."""
    return np.array([values] * height, dtype).repeat(width, axis=1)


def indexed(indices, colours):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colours).tobytes())
    return image


def write_text(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)


def write_class_folders(folder, bad=False, classes=("cat", "dog"), **sizes):
    """Writes, for each split in `sizes`, that many noisy pictures of each class."""
    random = np.random.RandomState(0)
    for split, size in sizes.items():
        for label, name in enumerate(classes):
            for index in range(size):
                pixels = random.randint(0, 128, (20, 24, 3), np.uint8) + np.uint8(40 * label)
                save(folder / split / name / f"{index}.jpg", pixels)
    if bad:
        whole = (folder / "train/cat/0.jpg").read_bytes()
        (folder / "train/cat/cut.jpg").write_bytes(whole[:-200])
        (folder / "val/dog/empty.png").write_bytes(b"")
