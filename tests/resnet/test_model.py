import importlib
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from official.datasets import images
from official.errors import UserError
from official.resnet import model
from official.resnet.settings import ResNetSettings
from official.run.checkpoints import Checkpoints, decode
from official.unet import model as unet_model
from tests.datasets.writers import write_class_folders
from tests.reference import photographs
from tests.support import ROOT, hub_model, records, run, serving

PUBLISHED = {20: 269_722, 32: 464_154, 44: 658_586, 56: 853_018, 110: 1_727_962}
PUBLISHED |= {18: 11_689_512, 34: 21_797_672, 50: 25_557_032, 101: 44_549_160, 152: 60_192_808}


@pytest.mark.parametrize(("size", "count"), PUBLISHED.items())
@pytest.mark.slow
def test_parameter_counts(size, count):
    network = model.build(size, 10 if count < 10**7 else 1000)
    assert sum(np.prod(v.shape) for v in network.trainable_variables) == count


@pytest.mark.parametrize(
    "name", ["microsoft/resnet-50", "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"]
)
@pytest.mark.slow
def test_pretrained_resnets_give_pytorchs_probabilities(name, tmp_path):
    reference = json.loads((ROOT / "tests/reference/resnet.json").read_text())[name]
    photographs.write(tmp_path / "in")
    found = run("resnet", "--mode predict --inputs in --pretrained", hub_model(name))
    found = {Path(entry["file"]).name: entry["top"] for entry in found["predictions"]}
    assert found.keys() == reference.keys()
    for file, expected in reference.items():
        ours = [(top["index"], top["probability"]) for top in found[file]]
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3, err_msg=file)
    assert found["blood_cells.jpg"][0]["label"].startswith("measuring cup")  # Class 647.


@pytest.mark.slow
def test_a_run_is_fine_tuned_for_other_classes_and_exported(tmp_path):
    write_class_folders(tmp_path / "two", train=4, val=1)
    write_class_folders(tmp_path / "three", classes="abc", train=2, val=1)
    run("resnet", "--data_dir two --model_dir first -te 1 --image_size 16")
    run("resnet", "--data_dir three --model_dir second -te 1 --pretrained first --freeze_backbone")
    first, second = (decode(Checkpoints(Path(name)).read())[0] for name in ("first", "second"))
    backbone = [name for name in first if name.startswith("model/") and "head" not in name]
    assert all(np.array_equal(first[name], second[name]) for name in backbone)
    assert first["model/stem/norm/moving_mean"].any()
    assert second["model/head/bias"].shape == (3,)
    assert second["model/head/bias"].any()
    run("resnet", "--data_dir two --model_dir third -te 1 --pretrained first --freeze_bn")
    third = decode(Checkpoints(Path("third")).read())[0]
    kept = {name for name in backbone if np.array_equal(first[name], third[name])}
    assert kept == {name for name in backbone if "/moving_" in name}
    inherited = [ResNetSettings.create({"pretrained": r}).freeze_bn for r in ("first", "third")]
    assert inherited == [False, True]
    [found] = run("resnet", "--mode predict --inputs two/val/cat --model_dir second")["predictions"]
    run("resnet", "--mode export --export_dir saved --model_dir second")
    served = serving.serve("saved", images.read_rgb(found["file"])[None], tmp_path)
    assert served["probabilities"].max() == pytest.approx(found["top"][0]["probability"], abs=1e-5)
    assert served["label"][0].decode() == found["top"][0]["label"]


def test_published_weights_keep_their_statistics_but_a_stored_run_keeps_its_recipe(tmp_path):
    config = {"model_type": "resnet", "depths": [2, 2, 2, 2], "layer_type": "basic"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    given = {"pretrained": str(tmp_path)}
    assert ResNetSettings.create(given | {"micro_batch_size": 5}).freeze_bn  # It has no groups.
    assert not ResNetSettings.create(given | {"sync_bn": True}).freeze_bn
    assert not ResNetSettings.create({}, saved=given | {"resnet_size": 18}).freeze_bn
    with pytest.raises(UserError, match="takes no statistics"):
        ResNetSettings.create(given | {"sync_bn": True, "freeze_bn": True})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sync_bn --deterministic", "--deterministic cannot"),
        ("--sync_bn --micro_batch_size 8", "one forward pass"),
        ("--micro_batch_size 48", "would split"),
        ("--freeze_backbone", "Give --pretrained"),
        ("--shift 32", "nothing of the image"),
        ("--freeze_bn", "Give --pretrained"),
        ("--pretrained ./nowhere", "does not exist"),
        ("--mixup 1 -bs 1", "take pairs"),
        ("--class_weights 1,2", "each of the 10 classes"),
        ("--class_weights automatic", "takes float values"),
        ("--class_weights 0,0", "all 0"),
        ("--centre_crop 0", "from 0.1 to 1"),
        ("--resnet_size 21", "Use one of"),
        ("--data_dir .", "holds no labelled images"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(UserError, match=message):
        run("resnet", flags)


def test_the_size_chooses_the_recipe_and_flags_win():
    settings = ResNetSettings.create({"resnet_size": 50, "data_dir": "x", "batch_size": 8})
    assert (settings.image_size, settings.train_epochs, settings.batch_size) == (224, 90, 8)


def test_only_pad_crop_shifts():
    flags = ({}, {"shift": 2}, {"shift": 0}, {"shift": 2, "augmentation": "resized_crop"})
    assert [ResNetSettings.create(given).largest_shift for given in flags] == [4, 2, 0, 0]


@pytest.mark.slow
def test_noaugment_trains_as_no_shift_and_no_flip_do(tmp_path):
    write_class_folders(tmp_path / "data", train=2, val=1)
    common = "--data_dir data --resnet_size 9 --image_size 8 -bs 4 --max_train_steps 1"

    def first_loss(name, flags):
        run("resnet", common, "--model_dir", name, flags)
        return records(name, "train")[0]["loss"]

    neither = first_loss("neither", "--shift 0 --noflip")
    assert first_loss("noaugment", "--shift 2 --mixup 1 --rand_augment 0.5 --noaugment") == neither
    assert first_loss("augmented", "--shift 2") != neither


def test_a_run_from_before_the_augment_flag_still_augments():
    assert ResNetSettings.create({}, saved={"augmentation": "pad_crop"}).augment


@pytest.mark.parametrize("size", [20, 18])
def test_a_keras_file_loads_beside_other_layers_called_conv_norm(tmp_path, monkeypatch, size):
    shutil.copytree(ROOT / "official/resnet", tmp_path / f"copy_of_resnet{size}")
    monkeypatch.syspath_prepend(tmp_path)
    copy = importlib.import_module(f"copy_of_resnet{size}.model")
    assert keras.saving.get_registered_name(model.ConvNorm) == "official.resnet>ConvNorm"
    assert keras.saving.get_registered_name(copy.ConvNorm) == f"copy_of_resnet{size}>ConvNorm"
    assert keras.saving.get_registered_name(unet_model.ConvNorm) != "official.resnet>ConvNorm"

    network = model.build(size, classes=3)
    network.save("resnet.keras")
    loaded = keras.saving.load_model("resnet.keras")
    assert type(loaded.get_layer("stem")) is model.ConvNorm
    pixels = np.random.RandomState(0).uniform(0, 255, (2, 16, 16, 3))
    np.testing.assert_array_equal(loaded(pixels), network(pixels))


@pytest.mark.slow
def test_sync_bn_with_an_idle_replica_takes_the_step_of_one_group(tmp_path):
    write_class_folders(tmp_path / "data", train=2, val=1)
    common = "--data_dir data --image_size 8 -bs 8 --max_train_steps 1 -lr 0.01 --mixup 1"
    run("resnet", common, "--model_dir group")
    run("resnet", common, "--model_dir sync --sync_bn -ng 2")
    group, sync = (decode(Checkpoints(Path(name)).read())[0] for name in ("group", "sync"))
    for name in group:
        np.testing.assert_allclose(sync[name], group[name], atol=2e-4, err_msg=name)
