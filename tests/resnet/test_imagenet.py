"""When the 1,000 classes of a head and those of a data set are the same."""

import hashlib

from official.resnet import data
from official.training import Pretrained

IDS = [f"n{number:08}" for number in range(1000)]
PUBLISHED = {"class_names": Pretrained.imagenet_labels()}


def test_a_thousand_other_wordnet_ids_are_not_imagenets():
    assert not data.are_same(IDS, PUBLISHED)


def test_imagenets_ids_stand_for_its_names_and_for_no_others(monkeypatch):
    digest = hashlib.sha256(" ".join(IDS).encode()).hexdigest()
    monkeypatch.setattr(data, "_DIGEST_OF_IMAGENET_IDS", digest)
    assert data.are_same(IDS, PUBLISHED)
    assert not data.are_same(IDS[::-1], PUBLISHED)
    assert not data.are_same(IDS, {"class_names": [f"product {n}" for n in range(1000)]})
