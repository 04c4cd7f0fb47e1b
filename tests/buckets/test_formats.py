"""Every format gives the same examples from a bucket as from a disk."""

import random
from pathlib import Path

import numpy as np
import pytest
import tifffile

from official import files
from official.mnist import data as mnist_data
from official.mnist.settings import MnistSettings
from tests.datasets import exports, reading
from tests.datasets.writers import bands, noise, save, write_idx_set
from tests.resnet.support import write_shard


def assert_same_examples(read, server, prefix):
    on_disk = read(Path.cwd())
    url = server.upload(Path.cwd(), prefix)
    files.list_once(url)
    in_bucket = read(url)
    assert in_bucket.description.startswith(url)
    assert in_bucket.facts == on_disk.facts
    for ours, reference in ((in_bucket.train, on_disk.train), (in_bucket.eval, on_disk.eval)):
        assert len(ours) == len(reference)
        for index in {0, len(reference) - 1}:
            np.testing.assert_equal(*(as_arrays(each.peek(index)) for each in (ours, reference)))


def as_arrays(example):
    return {name: np.asarray(value) for name, value in example.items()}


CASES = [
    *((reading.resnet, write) for write in exports.LABELS),
    *((reading.unet, write) for write in exports.MASKS + exports.OUTLINES),
    *((reading.detr, write) for write in exports.BOXES),
]


@pytest.mark.parametrize(("read", "write"), CASES)
def test_annotations(read, write, server, prefix):
    write(exports.make(0), random.Random(0))
    assert_same_examples(read, server, prefix)


def test_records(server, prefix):
    for split in ("train", "validation"):
        write_shard(
            Path(f"{split}-00000-of-00001"), "image/encoded", "image/class/label", [0, 1, 0]
        )
    assert_same_examples(reading.resnet, server, prefix)


def test_idx(server, prefix):
    write_idx_set(Path.cwd())
    assert_same_examples(
        lambda folder: reading.load(mnist_data, MnistSettings, folder, None, {}), server, prefix
    )


def test_stacks_and_arrays(server, prefix):
    for split in ("train", "val"):
        for kind in ("images", "masks"):
            Path(split, kind).mkdir(parents=True)
        seeds = range(len(split), len(split) + 2)
        stacks = {"images": [noise(n)[..., 0] for n in seeds], "masks": [bands(0, 1, 0, 1)] * 2}
        for kind, slices in stacks.items():
            tifffile.imwrite(f"{split}/{kind}/a.tif", np.stack(slices), photometric="minisblack")
        np.save(f"{split}/images/b.npy", noise(9 + len(split))[..., 0])
        save(f"{split}/masks/b.png", bands(1, 1, 0, 0))
    assert_same_examples(reading.unet, server, prefix)
