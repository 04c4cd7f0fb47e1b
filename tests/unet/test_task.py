import importlib
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from official.settings import flags
from official.unet import augment, model, tiles
from official.unet.settings import UNetSettings
from tests.datasets.writers import save
from tests.support import ROOT, layouts, records, run, serving
from tests.unet.scenarios import TINY, write_pairs


@pytest.mark.parametrize("layout", layouts.WITH_MODELS)
def test_one_hash_and_one_dice(observed, layout):
    ours, reference = observed(layout)["unet"], observed("one_device")["unet"]
    assert (ours["step"], ours["eval"]["examples"]) == (8, 2)
    layouts.assert_same_run(ours, reference)


def test_the_papers_size():
    network = model.build(1, 2, depth=4, base_filters=64)
    assert network.get_layer("bottom.conv2").filters == 1024
    assert network.count_params() == 31_030_658 - 960  # Ours has no biases where it enlarges.


@pytest.mark.parametrize("depth", [1, 3])
def test_tiles_give_the_logits_of_the_whole_image(depth):
    network = model.build(1, 3, depth, 4)
    image = tf.random.stateless_normal([168, 152, 1], [0, 0])
    whole = network(image[None])[0]
    tiler = tiles.Tiler(lambda x: network(x[None])[0], depth, tile_size=70)

    def error(logits, corner):
        return tf.reduce_max(tf.abs(logits - tiles.window(whole, corner, tf.shape(logits))))

    for block_size, blocks in ((70, 9), (100, 4), (1000, 1)):
        errors = tiler.map(error, image, tf.float32, block_size)
        assert (len(errors), np.max(errors) < 1e-4) == (blocks, True)
    assert np.mean(tiler.labels(image).numpy() != np.argmax(whole, -1)) < 1e-3


def test_image_and_mask_are_augmented_alike_and_labels_never_blend():
    blocks = np.random.RandomState(0).choice([0, 1, 15], (4, 5)).repeat(16, 0).repeat(16, 1)
    example = {
        "image": tf.constant(blocks[..., None], tf.uint8),
        "mask": tf.constant(blocks, tf.uint8),
    }
    settings = UNetSettings(crop_size=72, rotation=180, flip="both", elastic=3, intensity=0)
    crops = [augment.crop(example, tf.constant([0, k]), settings, [7.0]) for k in (1, 1, 2, 3)]
    for crop in crops:
        image, mask = crop["image"].numpy()[..., 0], crop["mask"].numpy()
        assert set(mask.ravel()) == {0, 1, 15, 255}
        assert (image[mask == 255] == 7).all()
        assert np.mean(np.abs(image - mask)[mask != 255] < 1e-3) > 0.85  # All but the edges.
    assert np.array_equal(crops[0]["image"], crops[1]["image"])
    assert not np.array_equal(crops[0]["mask"], crops[2]["mask"])


def crops_of_a_ramp(settings):
    """Crops of a 40 x 50 image whose pixel at (y, x) is 50 y + x, and whose mask is that mod 7."""
    ramp = np.arange(40 * 50).reshape(40, 50)
    example = {
        "image": tf.constant(ramp[..., None], tf.uint16),
        "mask": tf.constant(ramp % 7, tf.uint8),
    }
    return [augment.crop(example, tf.constant([0, k]), settings, [1000.0]) for k in range(12)]


def test_noaugment_cuts_plain_windows_at_random_places():
    arguments = ["--noaugment", "--crop_size=8", "--flip=both", "--rotation=90", "--intensity=0.5"]
    settings = UNetSettings.create({"data_dir": "any", **flags.parse(UNetSettings, arguments)})
    corners = set()
    for crop in crops_of_a_ramp(settings):
        top, left = divmod(int(crop["image"][0, 0, 0]), 50)
        window = 50 * np.arange(top, top + 8)[:, None] + np.arange(left, left + 8)
        assert np.array_equal(crop["image"][..., 0], window)
        assert np.array_equal(crop["mask"], window % 7)
        corners.add((top, left))
    assert len(corners) == 12


@pytest.mark.parametrize(
    "change", [{"flip": "both"}, {"rotation": 90}, {"elastic": 2}, {"intensity": 0.5}]
)
def test_each_augmentation_is_on_by_default_and_off_with_noaugment(change):
    def images(**settings):
        crops = crops_of_a_ramp(UNetSettings(crop_size=8, **settings))
        return np.stack([crop["image"] for crop in crops])

    nothing = {"flip": "none", "rotation": 0, "elastic": 0, "intensity": 0}
    assert not np.array_equal(images(**nothing | change), images(**nothing))
    assert np.array_equal(images(augment=False, **nothing | change), images(**nothing))


def test_a_run_stored_without_the_flag_still_augments():
    assert UNetSettings.create({}, saved={"depth": 2, "rotation": 10.0}).augment is True


def test_a_keras_file_loads_beside_resnet_and_a_copy(tmp_path, monkeypatch):
    network = model.build(channels=1, classes=3, depth=1, base_filters=4)
    network.save("unet.keras")
    shutil.copytree(ROOT / "official/unet", tmp_path / "copied_unet")
    monkeypatch.syspath_prepend(tmp_path)
    copy = importlib.import_module("copied_unet.model")
    importlib.import_module("official.resnet.model")

    loaded = keras.saving.load_model("unet.keras")
    image = tf.random.stateless_normal([1, 8, 6, 1], [0, 0])
    assert type(loaded.get_layer("down0.conv1")) is model.ConvNorm
    assert np.array_equal(loaded(image), network(image))
    assert keras.saving.get_registered_name(model.ConvNorm) == "official.unet>ConvNorm"
    assert keras.saving.get_registered_name(copy.ConvNorm) == "copied_unet>ConvNorm"


@pytest.mark.slow
def test_train_predict_and_export(tmp_path):
    write_pairs(tmp_path / "data")
    recipe = "-te 60 -lr 0.02 --rotation 0 --elastic 0 --epochs_between_evals 30"
    results = run("unet", TINY, recipe, "--data_dir data --model_dir run")
    assert results["eval"]["dice"] > 0.8
    assert records("run", "eval")[-1]["dice"] == results["eval"]["dice"]
    assert "samples/0" in EventAccumulator("run/tensorboard").Reload().Tags()["images"]
    write_pairs(tmp_path / "other", count=5)
    own, other = (
        run("unet", "--mode eval --model_dir run", more) for more in ("", "--data_dir other")
    )
    assert (own["eval"]["examples"], other["eval"]["examples"]) == (2, 5)  # Held out, and all.
    image = np.random.RandomState(1).randint(0, 256, (37, 50, 1), np.uint8)
    save(tmp_path / "new/a.png", image[..., 0])
    (tmp_path / "new/empty.png").touch()
    run("unet", "--mode predict --inputs new --model_dir run --skip_bad_files")
    [found] = json.loads(Path("run/predictions.json").read_text())
    mask = np.asarray(Image.open(found["mask"]))
    assert np.mean(mask == (image[..., 0] > 127)) > 0.8
    assert Image.open(found["overlay"]).size == (50, 37)
    run("unet", "--mode export --export_dir saved --model_dir run")
    assert np.array_equal(serving.serve("saved", image[None], tmp_path)["mask"][0], mask)
