"""A folder that the real tensorflow-datasets has prepared. The garden's environment has it."""

import numpy as np
import pytest

from tests.resnet.test_formats import PIXELS, contents, expected, load

tfds = pytest.importorskip("tensorflow_datasets")


def test_it_gives_the_images_labels_and_names_that_went_in(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    features = {
        "kind": tfds.features.ClassLabel(names=["cat", "dog"]),
        "img": tfds.features.Image(),
    }
    labels = {"train": [1, 0, 1], "validation": [1], "test": [-1]}
    tfds.dataset_builders.store_as_tfds_dataset(
        "pets",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        {
            split: [(i, {"img": PIXELS[i], "kind": np.int64(k)}) for i, k in enumerate(kinds)]
            for split, kinds in labels.items()
        },
        data_dir=tmp_path / "data",
        disable_shuffling=True,
    )
    found = load("data/pets")
    assert (contents(found.train), contents(found.eval)) == (expected(1, 0, 1), expected(1))
    assert found.facts["class_names"] == ["cat", "dog"]
