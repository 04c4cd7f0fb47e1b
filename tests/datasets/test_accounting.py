"""A file that speaks of the images is used, or stops the run with the flag that sets it aside."""

import json
import re
import shlex
from pathlib import Path

import pytest

from official.errors import UserError
from tests.datasets.reading import sizes, unet
from tests.datasets.test_splits import READERS, every_reader
from tests.datasets.writers import noise, write_text
from tests.support import run

NAMES = [f"shot{number}.png" for number in range(10)]


def write(read):
    for number, name in enumerate(NAMES):
        READERS[read](name, number, noise(number))


def evaluated(data):
    return sorted(Path(data.eval.name(index)).name for index in range(len(data.eval)))


@every_reader
@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("bad ones.txt", "shot1.png\nshot2.png\n"),
        ("deep/er/hold[out].lst", "shot1\nshot2\n"),
        ("notes, old.csv", "file,remark\nshot1.png,blurred\n"),
        ("export.json", json.dumps([{"data": {"image": "/upload/shot1.png"}}])),
        ("boxes.xml", "<dataset><image file='shot1.png'/></dataset>"),
        ("folds.yaml", "holdout:\n  - shot1.png\n"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_message_gives_the_flag_that_sets_it_aside(read, file, content, encoding):
    write(read)
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(content, encoding)
    with pytest.raises(UserError, match=f"{re.escape(file)} speaks of the images") as refusal:
        read()
    [pattern] = shlex.split(refusal.value.advice.rpartition("--ignore_files")[2])
    data = read(ignore_files=tuple(pattern.split(",")))
    assert sum(sizes(data)) == 10
    assert file in data.account.unused_files


def test_a_file_for_each_image_gets_one_pattern():
    write(unet)
    for name in NAMES:
        write_text(Path("images", name).with_suffix(".json"), '{"labels": [3]}')
    with pytest.raises(UserError, match=r"--ignore_files 'images/\*\.json'"):
        unet()
    assert sum(sizes(unet(ignore_files=("images/*.json",)))) == 10


@every_reader
def test_other_files_stop_nothing(read):
    write(read)
    write_text("README.txt", "shot1.png\nshot2.png\n")
    write_text("LICENSE.txt", "shot1.png is mine.")
    write_text("sample_submission.csv", "id,label\nshot1.png,cat\n")
    write_text("history.csv", "epoch,loss\n1,0.5\n2,0.4\n")
    write_text("notes.json", '{"categories": [{"id": 0, "name": "shot1"}]}')
    write_text("run/results.json", '{"file": "shot1.png"}')
    assert sum(sizes(read())) == 10


@every_reader
@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train.txt", "val.txt"),
        ("a/trainlist.txt", "a/testlist.txt"),
        ("trainval.txt", "val.txt"),
        (None, "valid_ids.csv"),
    ],
)
def test_lists_give_the_splits(read, train, val):
    write(read)
    write_text(val, "\r\n".join(NAMES[:3]))
    if train:
        write_text(train, "\n".join(name[:-4] for name in NAMES[0 if "val" in train else 3 : -1]))
    data = read()
    assert (len(data.train), evaluated(data)) == (6 if train else 7, NAMES[:3])
    assert data.eval_is_test == ("test" in val)


@every_reader
def test_a_column_of_any_title_gives_the_splits(read):
    write(read)
    rows = [f"{name},{'val' if name in NAMES[:3] else 'train'}" for name in NAMES]
    write_text("about.csv", "\n".join(["file,phase", *rows]))
    with pytest.raises(UserError, match="--split_column"):
        read()
    assert evaluated(read(split_column="phase")) == NAMES[:3]


@every_reader
def test_lists_that_cannot_be_followed_are_named(read):
    write(read)
    write_text("val.txt", "shot1\nshot99\n")
    with pytest.raises(UserError, match=r"val\.txt names shot99.* --skip_bad_files"):
        read()
    assert evaluated(read(skip_bad_files=True)) == ["shot1.png"]

    write_text("val.txt", "shot1\nshot2\n")
    write_text("fold2/val.txt", "shot2\nshot3\n")
    with pytest.raises(UserError, match="give different val splits"):
        read()
    assert evaluated(read(ignore_files=("fold2",))) == ["shot1.png", "shot2.png"]


def test_a_list_does_not_move_validation_images_into_training():
    write(unet)
    Path("val").mkdir()
    for folder in ("images", "masks"):
        Path(folder).rename(f"val/{folder}")
    write_text("train.txt", "shot1\nshot2\n")
    with pytest.raises(UserError, match="for training, but it is in the val split"):
        unet()


@pytest.mark.slow
def test_a_run_remembers_what_is_set_aside():
    write(unet)
    write_text("old.txt", "shot1\nshot2\n")
    flags = "--depth 1 --base_filters 2 --crop_size 16 --max_train_steps 1"
    trained = run("unet", "--data_dir . --model_dir run --ignore_files old.txt", flags)
    assert run("unet", "--mode eval --model_dir run")["eval"] == trained["eval"]
