import gzip
import struct

import numpy as np
import pytest

from official.datasets import digits
from official.datasets.formats import idx
from official.errors import UserError
from tests.datasets.writers import write_idx_set


@pytest.mark.parametrize(
    "spelling",
    [
        {},
        {"name": "{split}-{kind}-idx{rank}-ubyte.gz", "pack": gzip.compress},
        {"name": "{split}-{kind}.idx{rank}-ubyte"},
        {"name": "{split}-{kind}-idx{rank}-ubyte.gz"},  # A browser has unpacked it.
        {"name": "{split}-{kind}-idx{rank}-ubyte", "pack": gzip.compress},
        {"name": "{split}-{kind}-idx{rank}-ubyte/{split}-{kind}-idx{rank}-ubyte"},
        {"name": "raw/{split}-{kind}-idx{rank}-ubyte"},
    ],
)
def test_usual_spellings_read_alike(tmp_path, spelling):
    images = write_idx_set(tmp_path, **spelling)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"litter")
    splits = idx.read_splits(tmp_path)
    assert np.array_equal(splits["train"].images[..., 0], images)
    assert splits["eval"].labels.tolist() == list(range(10))


def test_emnist_is_turned_upright(tmp_path):
    images = write_idx_set(tmp_path, "emnist-digits-{split}-{kind}-idx{rank}-ubyte", "test")
    assert np.array_equal(idx.read_splits(tmp_path)["train"].images[3, :, :, 0], images[3].T)


def test_two_sets_in_one_folder_are_refused(tmp_path):
    for part in ("digits", "letters"):
        write_idx_set(tmp_path, f"emnist-{part}-{{split}}-{{kind}}-idx{{rank}}-ubyte", "test")
    with pytest.raises(UserError, match="two data sets"):
        idx.read_splits(tmp_path)


def test_keras_npz_is_read_but_never_unpickled(tmp_path):
    x, y = np.ones((3, 28, 28), np.uint8), np.uint8([1, 2, 3])
    np.savez(tmp_path / "mnist.npz", x_train=x, y_train=y, x_test=x[:1], y_test=y[:1])
    assert idx.read_splits(tmp_path)["train"].labels.tolist() == [1, 2, 3]
    np.savez(tmp_path / "mnist.npz", x_train=x.astype(object), y_train=y, x_test=x, y_test=y)
    with pytest.raises(UserError, match="allow_pickle"):
        idx.read_splits(tmp_path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_cut_anywhere_is_named(tmp_path, pack):
    write_idx_set(tmp_path, pack=pack, size=2)
    path = tmp_path / "train-images-idx3-ubyte"
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=path.name):
            idx.read_splits(tmp_path)


def test_a_huge_header_is_refused_before_reading(tmp_path):
    (tmp_path / "x").write_bytes(struct.pack(">HBB3I", 0, 8, 3, 2**31, 28, 28))
    with pytest.raises(UserError, match="the limit is"):
        idx.read_idx(tmp_path / "x")


def test_the_embedded_digits_are_split_by_class():
    splits = digits.read_splits()
    assert np.bincount(splits["train"].labels).tolist() == [400] * 10
    assert np.bincount(splits["eval"].labels).tolist() == [100] * 10
    assert len({image.tobytes() for split in splits.values() for image in split.images}) == 5000
