"""--mode inspect, and what a run says and draws of its data before it trains."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.datasets.writers import (
    bands,
    noise,
    save,
    write_class_folders,
    write_idx_set,
    write_text,
)
from tests.detr.support import coco_content, write_coco
from tests.support import run


def inspect(model, *flags):
    report = run(model, "--mode inspect --data_dir data --model_dir out", *flags)
    stored = json.loads(Path("out/inspection.json").read_text())
    assert stored["splits"] == json.loads(json.dumps(report["splits"]))
    assert {path.name for path in Path("out").iterdir()} == {"inspection.json", "contact_sheet.png"}
    return report


def sheet_colours():
    with Image.open("out/contact_sheet.png") as sheet:
        return {colour for _, colour in sheet.convert("RGB").getcolors(2**24)}


def test_mnist():
    write_idx_set(Path("data"))
    train = inspect("mnist")["splits"]["train"]
    assert (train["examples"], set(train["per_class"].values())) == (20, {2})


def test_resnet_counts_examples_files_and_twins(capsys):
    save("data/train/cat/0.png", bands((200, 0, 0), width=20))
    save("data/train/cat/1.png", noise(1))
    save("data/train/dog/0.png", noise(2, side=40))
    save("data/val/dog/twin.png", noise(1))
    write_text("data/train/dog/notes.txt", "")
    report = inspect("resnet", "--noaugment")

    train = report["splits"]["train"]
    assert train["per_class"] == {"cat": 1, "dog": 1}  # The copy of an evaluated one is left out.
    assert (train["images"]["smallest"], train["images"]["largest"]) == ((16, 20, 3), (40, 40, 3))
    [twins] = report["in_both_splits"]
    assert [Path(twins[use]).name for use in ("train", "eval")] == ["1.png", "twin.png"]
    assert (200, 0, 0) in sheet_colours()
    assert capsys.readouterr().out.splitlines()[1:4] == [
        "Read as: class folders; train/ to train; val/dog/twin.png to evaluate",
        "Classes: cat, dog",
        "Not used: 1 .txt file (train/dog/notes.txt)",
    ]


def test_unet_counts_pixels_and_values():
    for number in range(2):
        save(f"data/images/{number}.png", bands(7, 900 + number, 8, 9, dtype=np.uint16))
        save(f"data/masks/{number}.png", bands(0, 1, 1, 255))
    train = inspect("unet")["splits"]["train"]
    assert train["per_class"] == {"0": 64, "1": 128, "(ignored)": 64}
    assert (train["unit"], train["images"]["values"]) == ("pixels", [7, 900])


def test_detr_counts_boxes():
    write_coco(Path("data/train"), coco_content([4, 1]))
    write_coco(Path("data/val"), coco_content([1]))
    train = inspect("detr", "--image_size 64")["splits"]["train"]
    assert train["per_class"] == {"class 1": 2, "class 7": 2, "class 90": 1}


def test_unreadable_files_are_listed_and_stop_nothing():
    write_class_folders(Path("data"), bad=True, train=2, val=1)
    splits = inspect("resnet")["splits"]
    unreadable = [Path(path).name for split in splits.values() for path in split["unreadable"]]
    assert unreadable == ["cut.jpg", "empty.png"]


def test_a_class_name_cannot_steer_the_terminal(capsys):
    write_class_folders(Path("data"), classes=("\x1b[2Jcat", "dog"), train=2)
    inspect("resnet")
    output = "".join(capsys.readouterr())
    assert "\x1b" not in output
    assert r"\x1b[2Jcat" in output


@pytest.mark.slow
def test_training_can_follow_in_the_same_folder_and_saves_the_same_sheet():
    write_class_folders(Path("data"), train=2, val=1)
    inspect("resnet", "--image_size 8")
    sheet = Path("out/contact_sheet.png")
    inspected = sheet.read_bytes()
    sheet.unlink()
    run("resnet", "--data_dir data --model_dir out --image_size 8 -bs 2 --max_train_steps 1")
    assert sheet.read_bytes() == inspected
