"""One data set gives the same examples in every format and layout, in any order of its classes."""

import random
from pathlib import Path

import numpy as np
import pytest

from tests.datasets import exports
from tests.datasets.reading import detr, resnet, unet
from tests.datasets.writers import write_text

SEEDS = range(3)


def written(write, monkeypatch):
    """Yields the data set of each seed, from inside the folder that it is written to."""
    top = Path.cwd()
    for seed in SEEDS:
        (top / str(seed)).mkdir()
        monkeypatch.chdir(top / str(seed))
        photos = exports.make(seed)
        write(photos, random.Random(seed))
        write_text("README.txt", f"The best is {photos[0].name}.png\n{photos[0].name}.png\n")
        yield photos


def examples(data):
    """By split and name."""
    return {
        (split, Path(source.name(index)).stem): source.as_read().peek(index)
        for split, source in (("train", data.train), ("val", data.eval))
        for index in range(len(source))
    }


@pytest.mark.parametrize("write", exports.LABELS)
def test_labels(write, monkeypatch):
    for photos in written(write, monkeypatch):
        data = resnet()
        names = data.facts["class_names"]
        found = {key: names[example["label"]] for key, example in examples(data).items()}
        assert found == {(photo.split, photo.name): photo.label for photo in photos}


@pytest.mark.parametrize("write", exports.MASKS + exports.OUTLINES)
def test_masks(write, monkeypatch):
    for photos in written(write, monkeypatch):
        data = unet()
        labels = {name: label for label, name in enumerate(data.facts["class_names"])}
        expected = {(photo.split, photo.name): photo.mask(labels) for photo in photos}
        found = {key: example["mask"].numpy() for key, example in examples(data).items()}
        np.testing.assert_equal(found, expected)
        trained = [mask for (split, _), mask in expected.items() if split == "train"]
        assert data.facts["class_pixels"] == np.bincount(np.ravel(trained)).tolist()


@pytest.mark.parametrize("write", exports.OUTLINES + exports.BOXES)
def test_boxes(write, monkeypatch):
    for photos in written(write, monkeypatch):
        data = detr()
        names = data.facts["class_names"]
        found = {
            key: [
                (names[label], tuple(np.round(box, 3).tolist()))
                for label, box in zip(example["labels"], example["boxes"], strict=True)
            ]
            for key, example in examples(data).items()
        }
        assert found == {(photo.split, photo.name): photo.objects for photo in photos}
