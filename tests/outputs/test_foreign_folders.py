"""Runs and data sets from other people: their links lead nowhere, and their text stays text."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from official.distribute import exits
from official.errors import UserError
from tests.datasets import reading
from tests.datasets.writers import bands, noise, save, write_class_folders
from tests.outputs.support import CLASSIFIER, contents, write_inputs, writer
from tests.support import run

PREDICT = "--mode predict --inputs inputs"


def link(path, target):
    if Path(path).is_dir():
        shutil.rmtree(path)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).unlink(missing_ok=True)
    Path(path).symlink_to(Path(target).absolute())


@pytest.fixture
def mine():
    """The contents of the folder `mine`, which is a run like `theirs`."""
    write_inputs()
    for folder in ("mine", "theirs"):
        run(writer(), "-te 4 -lr 0.5 --max_train_steps 2 --model_dir", folder)
    Path("mine/secret").write_text("a password")
    return contents("mine")


@pytest.mark.parametrize(
    ("name", "target", "flags"),
    [
        ("checkpoints", "mine/checkpoints", ""),
        ("metrics.jsonl", "mine/secret", ""),
        (".lock", "mine/new", "--mode eval"),
        ("tensorboard/plugins", "mine", "--profile_steps 3,4"),
        ("earlier", "mine", "--mode eval"),
        ("predictions", "mine", PREDICT),
        ("predictions/deep", "mine", PREDICT),
    ],
)
def test_a_link_that_would_be_written_through_is_refused(mine, name, target, flags):
    link(f"theirs/{name}", target)
    with pytest.raises(UserError, match=f"theirs/{name} links to .*--follow_links"):
        run(writer(), "--model_dir theirs", flags)
    assert contents("mine") == mine


def test_a_link_behind_a_link_is_refused(mine):
    link("theirs/inner/profile", "mine")
    link("theirs/tensorboard/plugins", "theirs/inner")
    with pytest.raises(UserError, match="plugins links to"):
        run(writer(), "--model_dir theirs --profile_steps 3,4")
    assert contents("mine") == mine


def test_other_links_are_replaced_and_not_copied_from(mine):
    names = "results.json model.weights.h5 audit.jsonl predictions.json predictions/a.txt.grey.png"
    for name in names.split():
        link(f"theirs/{name}", "mine/secret")
    link("theirs/.partial-samestep-x", "mine")
    os.utime("mine", (0, 0))  # As if it were abandoned.
    run(writer(), "--model_dir theirs --audit")
    run(writer(), "--model_dir theirs", PREDICT)
    assert contents("mine") == mine
    for name, content in contents("theirs").items():
        assert b"password" not in content or Path("theirs", name).is_symlink()


def test_linked_checkpoints_are_read_freely_and_written_when_asked(mine):
    link("theirs/checkpoints", "mine/checkpoints")
    assert run(writer(), "--model_dir theirs --mode eval")["step"] == 2
    assert contents("mine") == mine
    run(writer(), "--model_dir theirs --follow_links")
    assert Path("mine/checkpoints/step-00000008.safetensors").exists()


def test_an_export_does_not_write_through_a_link(mine):
    link("saved/fingerprint.pb", "mine/secret")
    with pytest.raises(UserError, match=r"such as fingerprint\.pb"):
        run(writer(), "--model_dir theirs --mode export --export_dir saved")
    assert contents("mine") == mine


def write_pairs():
    for index in range(4):
        save(f"data/images/{index}.png", noise(index))
        save(f"data/masks/{index}.png", bands(0, 1, 0, 1))


def write_yolo():
    for index in range(4):
        save(f"data/images/{index}.png", noise(index))
        Path("data/labels").mkdir(exist_ok=True)
        Path(f"data/labels/{index}.txt").write_text(f"{index % 2} 0.5 0.5 0.4 0.4")


@pytest.mark.parametrize(
    ("write", "read"), [(write_pairs, reading.unet), (write_yolo, reading.detr)]
)
def test_a_list_of_classes_is_followed_only_inside_the_folder(write, read, caplog):
    write()
    for place, names in (("data/kept.list", ["user", "password"]), ("private", ["0", "1"])):
        Path(place).write_text("user\npassword\n")
        link("data/classes.txt", place)
        assert read("data").facts["class_names"] == names
    assert "classes.txt links out of the data folder" in caplog.text


def test_links_to_images_and_to_folders_of_them_work():
    write_class_folders(Path("elsewhere"), train=2, val=1)
    link("data/val", "elsewhere/val")
    for path in Path("elsewhere/train").rglob("*.jpg"):
        link("data" / path.relative_to("elsewhere"), path)
    link("linked", "data")
    assert reading.sizes(reading.resnet("linked")) == (4, 2)


@pytest.mark.slow
def test_escapes_and_stray_bytes_in_class_names_are_shown_as_text(capfd):
    classes = "\x1b]0;title\x07\nDone", os.fsdecode(b"caf\xe9")
    write_class_folders(Path("data"), classes=classes, train=2, val=1)
    flags = "--data_dir data --image_size 16 -bs 2 --bn_group_size 2 --max_train_steps 1"
    run(CLASSIFIER, "--model_dir run", flags)
    run(CLASSIFIER, "--model_dir run --mode predict --inputs data/val")
    exits.announce(UserError(f"{classes} and {classes[0]}{classes[1]}"))
    shown = "".join(capfd.readouterr())
    assert "\\x1b]0;title\\x07" in shown and "caf\\xe9" in shown
    assert "\x1b" not in shown and "\x07" not in shown
    names = json.loads(Path("run/config.json").read_text())["data"]["facts"]["class_names"]
    np.testing.assert_equal(names, ["\x1b]0;title\x07\\nDone", "caf\\xe9"])
