"""Stored runs keep or get a manifest, and their own release's defaults."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from official.command import resuming
from official.errors import UserError
from official.run import config, manifest
from official.settings.flag_fields import OnResume
from tests.datasets.writers import noise, save
from tests.support import classes_of, run, snapshot
from tests.support.release import every_release

HERE = Path(__file__).parent
RESNET = HERE / "0.3.0/resnet"


@every_release
@pytest.mark.parametrize("model", ["mnist", "resnet", "unet", "detr"])
def test_no_setting_of_a_stored_run_comes_from_the_defaults_of_today(model, version):
    """A new flag needs an entry in `official.run.config_upgrade`."""
    abouts = classes_of(model)[0].about()
    remembered = {name for name in abouts if abouts[name].on_resume is not OnResume.FORGOTTEN}
    assert remembered <= config.read(HERE / version / model / "run", model).settings.keys()


def test_a_default_that_changes_leaves_a_stored_run_alone():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(classes_of("resnet")[0]):
        mixup: float = 0.2
        centre_crop: float = 0.9

    settings = resuming.resolve(Later, {}, config.read(HERE / "0.2.0/resnet/run", "resnet"))
    assert (settings.mixup, settings.centre_crop) == (0, 0.875)


@pytest.mark.slow
def test_an_evaluation_stores_the_manifest_unless_the_run_is_only_read():
    shutil.copytree(RESNET, ".", dirs_exist_ok=True)
    before = snapshot("run")
    read_only = run("resnet", "--mode eval --model_dir run --data_dir data --output_dir out")
    assert snapshot("run") == before
    # 0.3.0 held out a version of pictures that it trained on.
    assert (read_only["eval"]["examples"], read_only["trained_on_eval"]) == (2, True)

    run("resnet", "--mode eval --model_dir run --data_dir data")
    stored = manifest.read(Path("run"))
    assert [len(stored.of(split)) for split in ("train", "held_out", "unreadable")] == [14, 2, 1]
    save(Path("data", stored.of("train").names[0]), noise(50))
    save("data/cat/new.png", noise(51))
    assert run("resnet", "--mode eval --model_dir run --data_dir data")["eval"] == read_only["eval"]
    with pytest.raises(UserError, match=r"1 has other content .*; 1 is new \(cat/new\.png\)"):
        run("resnet", "--model_dir run --data_dir data")


@pytest.mark.slow
def test_a_stored_manifest_knows_its_files_and_their_splits():
    shutil.copytree(HERE / "0.4.0/resnet", ".", dirs_exist_ok=True)
    stored = manifest.read(Path("run"))
    assert [len(stored.of(split)) for split in ("train", "held_out", "unreadable")] == [14, 2, 1]
    save(Path("data", stored.of("train").names[0]), noise(50))
    save("data/cat/new.png", noise(51))
    with pytest.raises(UserError, match=r"1 has other content .*; 1 is new \(cat/new\.png\)"):
        run("resnet", "--model_dir run --data_dir data")


@pytest.mark.slow
def test_a_stored_run_whose_data_has_changed_does_not_claim_to_know_it():
    shutil.copytree(RESNET, ".", dirs_exist_ok=True)
    save("data/cat/new.png", noise(50))
    with pytest.raises(UserError, match="did not store which files"):
        run("resnet", "--model_dir run --data_dir data")
    assert run("resnet", "--mode eval --model_dir run --data_dir data")["trained_on_eval"] is None

    path = Path("run/config.json")
    path.write_text(path.read_text().replace("/tmp/stored/resnet", str(Path.cwd())))
    with pytest.raises(UserError, match="can no longer tell which part it has trained on"):
        run("resnet", "--mode eval --model_dir run")


@pytest.mark.slow
def test_a_stored_run_as_pretrained_weights_is_scored_on_what_it_held_out():
    stored = HERE / "0.2.0/unet"
    results = run("unet", "--mode eval --pretrained", stored / "run", "--data_dir", stored / "data")
    assert (results["eval"]["examples"], results["trained_on_eval"]) == (1, False)


@pytest.mark.slow
def test_a_finished_run_is_scored_on_what_its_files_hold_now():
    shutil.copytree(HERE / "0.3.0/unet", ".", dirs_exist_ok=True)
    flags = "--model_dir run --data_dir data"
    stored = run("unet", flags, "--mode eval --output_dir out")["eval"]["loss"]
    save("data/test/images/7.png", noise(50) // 4)
    now = run("unet", flags, "--mode eval --output_dir out")["eval"]["loss"]
    for _ in range(2):  # The second time, the run has a manifest.
        assert run("unet", flags, "--max_train_steps 2")["eval"]["loss"] == now != stored
