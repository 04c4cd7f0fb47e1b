"""A run resumes on its own data, wherever that is, and on no other."""

import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from official import api
from official.datasets.order import epoch_order
from official.datasets.source import Source
from official.errors import UserError
from official.run import manifest
from official.run.checkpoints import Checkpoints
from official.training.task import Data
from tests.datasets.writers import bands, idx_bytes, noise, save, write_text
from tests.detr.support import coco_content, write_coco
from tests.run.support import SHADES, evaluate, names_in, shade, train, write_shades
from tests.support import run, snapshot
from tests.support.toy import regression, source, toy

UNET = "--depth 1 --base_filters 2 --crop_size 16 --noaugment -bs 2 --model_dir run"


def swap(first, second):
    os.rename(first, "swapping")
    os.rename(second, first)
    os.rename("swapping", second)


def test_images_that_are_swapped_under_the_same_names_are_named_and_the_way_on_works():
    write_shades("data", 10)
    assert train()["eval"]["accuracy"] == 1
    swap("data/dark", "data/light")
    before = snapshot("run")
    for flags in ("", "-te 9"):
        with pytest.raises(UserError, match=r"18 have other content \(dark/0\.bmp, ") as refusal:
            train(flags)
    assert snapshot("run") == before
    assert evaluate("--output_dir scores")["eval"]["accuracy"] == 0

    way_on = shlex.split(str(refusal.value).splitlines()[-1])
    results = run(SHADES, *way_on, "-te 20")
    assert results["eval"]["accuracy"] == 1
    assert names_in("held_out", results["model_dir"]) == names_in("held_out")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: save("data/train/dark/9.bmp", shade("dark", 9)), r"1 is new \(train/dark/9"),
        (lambda: os.remove("data/train/light/2.bmp"), r"1 is missing \(train/light/2"),
        (lambda: save("data/train/dark/1.bmp", shade("dark", 9)), r"content \(train/dark/1"),
        (
            lambda: os.rename("data/train/dark/1.bmp", "data/train/light/x.bmp"),
            r"1 has another label \(train/dark/1",
        ),
    ],
)
def test_each_kind_of_change_to_one_file_is_named(change, named):
    write_shades("data/train", 4)
    write_shades("data/val", 1, start=4)
    train("--max_train_steps 1")
    change()
    with pytest.raises(UserError, match=named):
        train()


@pytest.mark.slow
def test_inverted_masks_are_refused():
    for number in range(4):
        save(f"data/images/{number}.png", noise(number))
        save(f"data/masks/{number}.png", bands(0, 255, 0, 0))
    run("unet", UNET, "--data_dir data -te 1")
    for number in range(4):
        save(f"data/masks/{number}.png", bands(255, 0, 255, 255))
    with pytest.raises(UserError, match=r"3 have other labels \(images/0\.png, "):
        run("unet", UNET)


@pytest.mark.slow
def test_a_moved_box_and_a_replaced_image_of_the_same_size_are_refused():
    content = coco_content([1, 1, 1])
    write_coco(Path("data/train"), content)
    write_coco(Path("data/val"), coco_content([1]))
    network = "--detr_size small --num_queries 3 --image_size 32 -bs 1"
    run("detr", network, "--data_dir data --model_dir run --max_train_steps 0")
    content["annotations"][0]["bbox"][0] += 1
    write_coco(Path("data/train"), content)
    last = content["images"][-1]
    save(f"data/train/{last['file_name']}", np.zeros([last["height"], last["width"], 3], np.uint8))
    with pytest.raises(UserError, match=r"1 has other content \(.*\); 1 has another label"):
        run("detr", "--model_dir run")


def test_one_corrected_label_among_arrays_is_refused():
    images, labels = noise(0, side=20)[:, :16].reshape(20, 4, 4, 3)[..., 0], np.uint8(range(20)) % 2
    write_text("data/README", "")
    Path("data/train-images-idx3-ubyte").write_bytes(idx_bytes(images))
    Path("data/train-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    run("mnist", "--data_dir data --model_dir run --shift 0 --max_train_steps 0")
    row = int(names_in("train")[0].split()[1])
    labels[row] ^= 1
    Path("data/train-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    with pytest.raises(UserError, match=rf"1 has another label \(Example {row}\)"):
        run("mnist", "--model_dir run")


def test_data_that_was_copied_and_renamed_resumes_to_the_same_bits():
    rows = ["file,shade,mood"]
    for number in range(12):
        name = ("dark", "light")[number % 2]
        save(f"data/images/{number}.bmp", shade(name, number))
        rows.append(f"{number}.bmp,{name},{number % 3}")
    write_text("data/tables/all.csv", "\n".join(rows))
    how_to_read = "--labels data/tables/all.csv --label_column shade"
    whole = train(how_to_read, folder="whole")
    train(how_to_read, "--max_train_steps 3")

    shutil.copytree("data", "elsewhere", copy_function=shutil.copyfile)
    shutil.rmtree("data")
    os.rename("elsewhere/images/0.bmp", "elsewhere/images/z.bmp")  # It now comes last.
    write_text("elsewhere/tables/all.csv", "\n".join(rows).replace("\n0.bmp", "\nz.bmp"))
    resumed = train(data="elsewhere")
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert resumed["eval"]["loss"] == whole["eval"]["loss"]


def test_a_finished_run_scores_changed_evaluation_images_anew():
    write_shades("data/train", 8)
    write_shades("data/val", 2, start=8)
    assert train()["eval"]["accuracy"] == 1
    swap("data/val/dark", "data/val/light")
    assert train()["eval"]["accuracy"] == 0


def test_an_interrupted_resume_does_not_leave_the_old_score_for_new_images(monkeypatch):
    write_shades("data/train", 8)
    write_shades("data/val", 2, start=8)
    train()
    swap("data/val/dark", "data/val/light")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("official.command.modes.TrainingLoop", lambda *_, **__: 1 / 0)
        train()
    assert train()["eval"]["accuracy"] == 0


def test_files_that_were_bad_from_the_start_may_be_mended():
    write_shades("data/train", 12)
    write_shades("data/val", 1, start=12)
    whole = train(folder="whole")
    in_order = manifest.read(Path("whole")).of("train").names[epoch_order(0, 0, 24)]
    contents = {Path("data", name): Path("data", name).read_bytes() for name in in_order[[9, -1]]}
    for path, content in contents.items():
        path.write_bytes(content[:70])
    with pytest.raises(UserError, match=rf"{in_order[9]} cannot be read"):
        train()
    for path, content in contents.items():
        path.write_bytes(content)
    assert train()["weights_sha256"] == whole["weights_sha256"]

    save(Path("data", in_order[-1]), shade("dark", 99))
    with pytest.raises(UserError, match="1 has other content"):
        train()


class Numbers(Source):
    """A user's own source, of which only a fingerprint is known."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def example(self, index, key):
        return {"x": tf.cast(index, tf.float32)}

    def fingerprint(self):
        return str(self.count)


def held_out_task(examples):
    def load_data(cls, settings, known):
        return Data(examples, examples).hold_out([0, 1], "two")

    return toy(regression, None, load_data=classmethod(load_data))


def test_a_source_with_only_a_fingerprint_is_never_scored_on_what_it_may_have_trained_on():
    run(held_out_task(Numbers(10)), "--model_dir run")
    assert run(held_out_task(Numbers(10)), "--mode eval --model_dir run")["eval"]["examples"] == 2
    with pytest.raises(UserError, match="its fingerprint differs"):
        run(held_out_task(Numbers(11)), "--model_dir run")
    with pytest.raises(UserError, match="can no longer tell which part it has trained on"):
        run(held_out_task(Numbers(11)), "--mode eval --model_dir run")


def test_held_out_rows_stay_held_out_when_others_come_before_them():
    run(held_out_task(source(x=[1, 2, 3, 3, 3])), "--model_dir run -lr 0")
    results = run(held_out_task(source(x=[7, 7, 1, 2, 3, 3, 3])), "--mode eval --model_dir run")
    assert results["eval"]["loss"] == (1 + 4) / 2 / 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-30], "is damaged: it is cut short"),
        (lambda text: text.replace('"train"', '"held_out"', 1), "was edited"),
        (lambda text: "", "is damaged"),
        (lambda text: text.replace('"format_version":1', '"format_version":2'), "Upgrade"),
    ],
)
def test_a_damaged_manifest_is_named(damage, message):
    classes = toy(regression, source(x=range(8)))
    run(classes, "--model_dir run --max_train_steps 1")
    path = Path("run", manifest.FILE_NAME)
    path.write_text(damage(path.read_text()))
    with pytest.raises(UserError, match=rf"manifest\.ndjson .*{message}"):
        run(classes, "--model_dir run")
    path.unlink()
    with pytest.raises(UserError, match=r"manifest\.ndjson is missing"):
        run(classes, "--model_dir run")


def test_a_run_may_lie_in_its_data_folder_and_have_its_line_ends_changed():
    write_shades("data", 5)
    train("--max_train_steps 1", folder="data/run")
    path = Path("data/run", manifest.FILE_NAME)
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert train(folder="data/run")["step"] == 3


def test_only_training_falls_back_from_a_damaged_checkpoint():
    write_shades("data", 5)
    whole = train("--checkpoint_every_steps 1")
    run(SHADES, "--mode export --model_dir run --export_dir shipped")
    shipped = snapshot("shipped")
    newest = Checkpoints(Path("run")).path(3)
    newest.write_bytes(newest.read_bytes()[:-9])

    refusal = r"step-00000003\.safetensors cannot be used.* step-00000002\.safetensors"
    for flags in (
        "--mode eval --model_dir run",
        "--mode eval --model_dir run --checkpoint best",
        "--mode predict --model_dir run --inputs data",
        "--mode export --model_dir run --export_dir shipped",
        "--pretrained run --data_dir data",
    ):
        with pytest.raises(UserError, match=refusal):
            run(SHADES, flags)
    with pytest.raises(UserError, match=refusal):
        api.load("run", SHADES[1])
    assert snapshot("shipped") == shipped
    assert train()["weights_sha256"] == whole["weights_sha256"]
