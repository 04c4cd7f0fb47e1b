import json
import os
import pickle
import shutil
import unicodedata

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from official.datasets import images, pipeline
from official.datasets.formats import record_index, records
from official.errors import UserError
from official.resnet import data, preprocessing
from official.resnet.settings import ResNetSettings
from tests.datasets.writers import (
    python_calls,
    read_in_graph,
    save,
    write_class_folders,
    write_idx_set,
)
from tests.resnet.support import PIXELS, write_shard

ROWS = PIXELS.transpose(0, 3, 1, 2).reshape(3, -1)


def load(folder, **flags):
    return data.load(ResNetSettings.create({"data_dir": str(folder), **flags}), None)


def contents(source):
    examples = [source.example(tf.constant(i, tf.int64), [0, 0]) for i in range(len(source))]
    return [(int(example["label"]), example["image"].numpy().tobytes()) for example in examples]


def expected(*labels):
    return [(label, pixels.tobytes()) for label, pixels in zip(labels, PIXELS, strict=False)]


def test_a_messy_folder_gives_the_result_of_a_clean_one(tmp_path):
    write_class_folders(tmp_path / "clean", classes=("café au lait", "dog"), train=2, val=1)
    decomposed = unicodedata.normalize("NFD", "café au lait")
    messy = tmp_path / "messy/unzipped"
    write_class_folders(messy, classes=(decomposed, "dog"), Train=2, Validation=1)
    (messy / "Train/dog/1.jpg").rename(messy / "Train/dog/1.JPG")
    for litter in (".DS_Store", "dog/._0.jpg", "dog/Thumbs.db", "dog/notes.txt"):
        (messy / "Train" / litter).write_text("litter")
    for litter in ("Train/.ipynb_checkpoints/a.jpg", "../__MACOSX/a.jpg", "test/unlabelled.jpg"):
        save(messy / litter, PIXELS[0])
    clean, found = load(tmp_path / "clean"), load(tmp_path / "messy")
    assert found.facts == clean.facts == {"class_names": ["café au lait", "dog"]}
    assert (contents(found.train), contents(found.eval)) == (
        contents(clean.train),
        contents(clean.eval),
    )


def test_without_a_split_a_tenth_of_each_class_is_held_out(tmp_path):
    write_class_folders(tmp_path, all=20)
    found = load(tmp_path / "all")
    assert "10% (seed 0) are held out" in found.how_split
    assert [label for label, _ in contents(found.eval)] == [0, 0, 1, 1]
    assert len(set(contents(found.train) + contents(found.eval))) == 40
    assert load(tmp_path / "all", seed=1).eval.fingerprint() == found.eval.fingerprint()


def test_evaluation_classes_go_by_name(tmp_path):
    write_class_folders(tmp_path, train=1, val=1)
    shutil.rmtree(tmp_path / "val/cat")
    assert [label for label, _ in contents(load(tmp_path).eval)] == [1]
    (tmp_path / "val/dog").rename(tmp_path / "val/emu")
    with pytest.raises(UserError, match="the class 'emu'"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("train", "test", "coarse"), [("data_batch_1", "test_batch", 0), ("train", "test", 1)]
)
def test_binary_cifar(tmp_path, train, test, coarse):
    folder = tmp_path / "cifar-bin"
    folder.mkdir()
    rows = np.c_[np.full((3, coarse), 9), [2, 0, 1], ROWS].astype(np.uint8)
    rows.tofile(folder / f"{train}.bin")
    rows[:1].tofile(folder / f"{test}.bin")
    assert contents(load(tmp_path).train) == expected(2, 0, 1)
    assert load(tmp_path).facts["class_names"] == ["0", "1", "2"]
    names = folder / ("fine_label_names.txt" if coarse else "batches.meta.txt")
    names.write_text("a\r\nb\r\nç\r\n\r\n", "utf-16")
    assert load(tmp_path).facts["class_names"] == ["a", "b", "ç"]
    (folder / f"{test}.bin").write_bytes(rows.tobytes()[:-1])
    with pytest.raises(UserError, match="cut off"):
        load(tmp_path)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_cifar(tmp_path, protocol):
    for name in ("train", "test"):
        batch = {
            b"data": ROWS,
            b"fine_labels": list(np.array([2, 0, 1])),
            b"coarse_labels": [0] * 3,
        }
        (tmp_path / name).write_bytes(pickle.dumps(batch, protocol))
    (tmp_path / "meta").write_bytes(pickle.dumps({b"fine_label_names": [b"a", b"b", b"c"]}))
    found = load(tmp_path)
    assert (contents(found.eval), found.facts["class_names"]) == (expected(2, 0, 1), list("abc"))


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": MakesFolder()}))
    with pytest.raises(UserError, match=r"asks to run \w+\.mkdir"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_tiny_imagenet(tmp_path):
    for wnid in ("n01", "n02"):
        save(tmp_path / f"train/{wnid}/images/0.JPEG", PIXELS[0])
    save(tmp_path / "val/images/val_0.JPEG", PIXELS[0], format="PNG")
    (tmp_path / "val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t0\t9\t9\n")
    (tmp_path / "words.txt").write_text("n01\tgoldfish, Carassius\nn02\ttabby cat\n")
    found = load(tmp_path)
    assert found.facts["class_names"] == ["n01 goldfish", "n02 tabby cat"]
    assert contents(found.eval) == expected(1)


def test_imagenet_shards_are_indexed_once(tmp_path, monkeypatch):
    shards = {
        "train-00000-of-00002": [3, 1],
        "train-00001-of-00002": [2],
        "validation-00000-of-00001": [3],
    }
    for name, labels in shards.items():
        write_shard(tmp_path / "data" / name, "image/encoded", "image/class/label", labels)
    assert contents(load("data").train) == expected(2, 0) + expected(1)
    with monkeypatch.context() as patch:
        patch.delattr(record_index, "_scan")
        assert contents(load("data").eval) == expected(2)
    shard = tmp_path / "data/train-00001-of-00002"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(UserError, match="00001-of-00002 is cut off"):
        load("data")
    shard.unlink()
    with pytest.raises(UserError, match="1 of the 2 train shards"):
        load("data")


def test_records_are_read_in_any_order_without_python(tmp_path):
    shards = [tmp_path / name for name in ("a", "empty", "é")]
    for shard, labels in zip(shards, ([5, 6, 7], [], [8, 9]), strict=True):
        write_shard(shard, "image", "label", labels)
    source = records.RecordSource(shards, records.Keys("image", "label"))
    with python_calls() as calls:
        examples = read_in_graph(source, ids=[4, 2, 0, 3, 2])
    assert not calls
    assert [example["label"] for example in examples] == [9, 7, 5, 8, 7]
    np.testing.assert_array_equal([e["image"] for e in examples], PIXELS[[1, 2, 0, 0, 2]])


def test_a_record_with_a_flipped_bit_is_named(tmp_path):
    shard = tmp_path / "shard"
    write_shard(shard, "image", "label", [1, 1, 1])
    source = records.RecordSource([shard], records.Keys("image", "label"))
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 4
    shard.write_bytes(content)
    with pytest.raises(UserError, match=f"Record 1 of {shard} fails its checksum"):
        records.RecordSource([shard], records.Keys("image", "label"))

    # The first source was indexed before the damage.
    first, second, third = (pipeline.find_fault(source, index) for index in range(3))
    assert (first, third) == (None, None)
    assert second.cause.startswith(f"Record 1 of {shard} cannot be read: corrupted record")


def test_photographs_need_no_python_and_evaluate_as_they_are_served(tmp_path):
    photo = np.random.RandomState(0).randint(0, 256, (90, 131, 3), np.uint8)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        save(tmp_path / f"train/{orientation}/0.jpg", photo, exif=exif)
    (tmp_path / "val").symlink_to("train")
    flags = {"augmentation": "resized_crop", "image_size": 24}
    found = load(tmp_path, **flags)
    with python_calls() as calls:
        trained, evaluated = read_in_graph(found.train), read_in_graph(found.eval)
    assert not calls
    assert {example["image"].shape for example in trained} == {(24, 24, 3)}
    for index, example in enumerate(evaluated):
        pixels = tf.constant(images.read_rgb(found.eval.name(index))[None])
        [served] = preprocessing.prepare(pixels, ResNetSettings.create(flags))
        np.testing.assert_array_equal(example["image"], served)


def test_a_prepared_tensorflow_datasets_folder(tmp_path):
    folder = tmp_path / "data/pets/1.0.0"
    for split, labels in (("train", [1, 0]), ("validation", [1]), ("test", [-1])):
        write_shard(folder / f"pets-{split}.tfrecord-00000-of-00001", "img", "kind", labels)
    core = "tensorflow_datasets.core.features"
    features = {
        "img": {"pythonClassName": f"{core}.image_feature.Image"},
        "kind": {"pythonClassName": f"{core}.class_label_feature.ClassLabel"},
    }
    (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": features}}))
    (folder / "dataset_info.json").write_text("{}")
    (folder / "kind.labels.txt").write_text("cat\ndog\n")
    found = load("data")
    assert (contents(found.train), found.facts["class_names"]) == (expected(1, 0), ["cat", "dog"])


def test_idx_becomes_rgb(tmp_path):
    grey = write_idx_set(tmp_path, size=32)
    assert contents(load(tmp_path).train)[0] == (0, grey[0, ..., None].repeat(3, 2).tobytes())


def test_noaugment_trains_on_the_centre_crops_that_evaluation_keeps(tmp_path):
    for split in ("train", "val"):
        for name, pixels in zip("abc", PIXELS, strict=True):
            save(tmp_path / split / name / "0.png", pixels)
    # At an image size of 28, evaluation takes the central 28 of 32 pixels, with no resizing.
    centres = [(label, pixels[2:30, 2:30].tobytes()) for label, pixels in enumerate(PIXELS)]
    flags = {"augmentation": "resized_crop", "image_size": 28}
    augmented, plain = load(tmp_path, **flags), load(tmp_path, **flags, augment=False)
    assert contents(plain.train) == centres
    assert contents(plain.eval) == contents(augmented.eval) == centres
    assert set(contents(augmented.train)).isdisjoint(centres)


def test_resized_crops_follow_the_key():
    settings = ResNetSettings.create({"resnet_size": 18, "image_size": 8})
    crops = [
        preprocessing.resized_crop(tf.constant(PIXELS[0]), [0, k], settings).numpy()
        for k in (1, 1, 2)
    ]
    assert np.array_equal(crops[0], crops[1])
    assert not np.array_equal(crops[0], crops[2])
    assert preprocessing.resized_crop(tf.constant(PIXELS[0, :1]), [0, 0], settings).shape == (
        8,
        8,
        3,
    )


@pytest.mark.parametrize(
    ("train", "test"), [("training_set", "test_set"), ("seg_train/seg_train", "seg_test")]
)
def test_split_folders_are_never_taken_for_classes(tmp_path, train, test):
    write_class_folders(tmp_path, **{train: 2, test: 1})
    found = load(tmp_path)
    assert (found.facts["class_names"], len(found.train), len(found.eval)) == (["cat", "dog"], 4, 2)


def test_a_class_may_be_called_train(tmp_path):
    write_class_folders(tmp_path, classes=("bus", "train"), all=2)
    assert load(tmp_path / "all").facts["class_names"] == ["bus", "train"]
