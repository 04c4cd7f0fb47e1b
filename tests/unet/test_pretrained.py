"""The U-Net on a ResNet, from another run, at another size, and in the data's colours."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from official.errors import UserError
from official.resnet import weights as resnet_weights
from official.run.checkpoints import Checkpoints, decode
from official.training.pretrained import Pretrained
from official.unet import augment, model, resizing, tiles, weights
from official.unet.settings import UNetSettings
from tests.datasets.writers import bands, indexed, noise, save
from tests.support import hub_model, run
from tests.unet.scenarios import TINY, write_pairs


def weights_of(folder):
    return decode(Checkpoints(Path(folder)).read())[0]


@pytest.mark.parametrize("size", [18, 34, 50])
@pytest.mark.slow
def test_a_resnet_reaches_no_further_than_the_tiles_margin(size):
    network, reach = model.build_on_resnet(1, 2, size), model.resnet_reach(size)
    for weight in network.weights:  # At their first zeros, these would hide most paths.
        if weight.name == "gamma" or weight.path == "head/kernel":
            weight.assign(tf.fill(weight.shape, 0.5))
    image = tf.random.stateless_normal([1, 32, 2 * reach + 96, 1], [0, 0])
    with tf.GradientTape() as tape:
        tape.watch(image)
        cell = network(image)[:, :, reach + 32 : reach + 64]
    columns = np.flatnonzero(np.any(tape.gradient(cell, image), axis=(0, 1, 3)))
    assert 32 <= columns.min() < 32 + reach / 2
    assert columns.max() < 2 * reach + 64


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7])
def test_a_first_kernel_sees_a_grey_image_alike_in_any_channels(channels):
    kernel = np.random.RandomState(0).normal(size=[7, 7, 3, 4]).astype(np.float32)
    adapted = weights.for_channels(kernel, channels)
    assert adapted.shape == (7, 7, channels, 4)
    np.testing.assert_allclose(adapted.sum(axis=2), kernel.sum(axis=2), atol=1e-6)


@pytest.mark.slow
def test_a_published_resnet_becomes_the_encoder(tmp_path):
    name = hub_model("timm/resnet18.a1_in1k")
    write_pairs(tmp_path / "pairs")
    flags = "--data_dir pairs --crop_size 32 -te 1 --freeze_backbone --model_dir run --pretrained"
    assert run("unet", flags, name)["eval"]["examples"] == 2
    published = resnet_weights.arrays(
        Pretrained.find(name, "resnet"), ["stem/kernel", "layer4.1.conv2/kernel"]
    )
    commit = json.loads(Path("run/config.json").read_text())["versions"]["pretrained"]
    assert commit == Pretrained.find(name, "resnet").folder.name
    ours = weights_of("run")
    assert np.array_equal(ours["model/layer4.1.conv2/kernel"], published["layer4.1.conv2/kernel"])
    assert np.array_equal(ours["model/stem/kernel"][:, :, 0], published["stem/kernel"].sum(axis=2))
    assert ours["model/head/kernel"].any()
    with pytest.raises(UserError, match="only an encoder"):
        run("unet", "--mode predict --inputs pairs/images --pretrained", name)
    with pytest.raises(UserError, match="Give --pretrained"):
        run("unet", "--encoder resnet18")
    with pytest.raises(UserError, match="its own --depth"):
        run("unet", "--depth 3 --pretrained", name)


@pytest.mark.slow
def test_another_run_is_the_start_and_predictions_have_the_datas_size_and_colours(tmp_path):
    write_pairs(tmp_path / "pairs")
    run("unet", TINY, "--data_dir pairs -te 1 --model_dir first")
    palette = [(10, 20, 30), (200, 0, 0), (0, 90, 250)]
    Path("coloured/masks").mkdir(parents=True)
    for index in range(5):
        save(f"coloured/images/{index}.png", noise(index))
        indexed(bands(0, 0, 1, 2), palette).save(f"coloured/masks/{index}.png")

    flags = "--pretrained first --max_train_steps 0 --image_size 10 --class_weights auto"
    evaluation = run("unet", "--data_dir coloured --model_dir second", flags)["eval"]
    assert [row["pixels"] for row in evaluation["per_class"].values()] == [128, 64, 64]
    first, second = weights_of("first"), weights_of("second")
    assert np.array_equal(first["model/up0.conv2/kernel"], second["model/up0.conv2/kernel"])
    assert second["model/head/bias"].shape == (3,)
    facts = json.loads(Path("second/config.json").read_text())["data"]["facts"]
    assert facts["class_pixels"] == [640, 320, 320]

    [found] = run("unet", "--mode predict --inputs coloured/images/0.png --model_dir second")[
        "predictions"
    ]
    mask = Image.open(found["mask"])
    assert (mask.size, mask.getpalette()[:9]) == ((16, 16), np.ravel(palette).tolist())
    assert set(palette) <= {colour for _, colour in Image.open(found["legend"]).getcolors(2**16)}


@settings(max_examples=20)
@given(st.tuples(*[st.integers(1, 40)] * 4), st.integers(1, 30))
def test_enlarged_tiles_are_those_of_the_whole(sides, tile_size):
    logits = tf.random.stateless_normal([*sides[:2], 3], [0, 0])
    whole = tf.image.resize(logits, sides[2:])
    corner, tile = tf.constant(sides[2:]) // 3, tf.constant([tile_size] * 2)
    ours = resizing.resize_window(logits, tf.constant(sides[2:]), corner, tile)
    np.testing.assert_allclose(ours, tiles.window(whole, corner, tile), atol=1e-4)


def masks_of_crops(mask, count, **flags):
    example = {"image": tf.constant(mask[..., None]), "mask": tf.constant(mask)}
    chosen = UNetSettings(crop_size=16, rotation=0, elastic=0, **flags)
    crop = tf.function(
        lambda key: augment.crop(example, key, chosen, [0.0])["mask"], autograph=False
    )
    return np.array([crop(tf.constant([0, key], tf.int64)) for key in range(count)])


def test_crops_find_a_rare_class_and_stay_inside_the_image():
    mask = np.zeros([200, 300], np.uint8)
    mask[199, 150] = 1
    assert not masks_of_crops(mask, 100).any()
    crops = masks_of_crops(mask, 400, rare_crops=0.8)
    assert crops.any(axis=(1, 2)).mean() == pytest.approx(0.8 / 2, abs=0.07)
    assert crops.max() == 1
    assert (masks_of_crops(mask | 255, 3, rare_crops=1) == 255).all()


def test_zoom_spans_its_range():
    columns = np.tile(np.arange(100, dtype=np.uint8), [100, 1])
    spans = np.ptp(masks_of_crops(columns, 200, zoom=2), axis=(1, 2))
    assert (spans.min(), spans.max()) == (pytest.approx(7.5, abs=1), pytest.approx(30, abs=1))
