import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from official.datasets import images
from official.datasets.order import example_keys
from official.detr import mask_head, model
from official.detr.settings import DetrSettings
from official.errors import UserError
from official.layers import context
from tests.datasets.writers import write_text
from tests.detr.scenarios import TINY
from tests.detr.support import coco_content, write_coco
from tests.reference import photographs
from tests.support import ROOT, hub_model, layouts, processes, records, run, serving


@pytest.mark.parametrize("layout", layouts.WITH_MODELS)
def test_one_hash_with_empty_images_and_uneven_counts(observed, layout):
    ours, reference = observed(layout)["detr"], observed("one_device")["detr"]
    assert (ours["step"], ours["eval"]["examples"]) == (6, 3)
    layouts.assert_same_run(ours, reference)


def test_padding_and_neighbours_change_nothing_even_with_dropout():
    size = model.Size(
        (1, 1, 1), True, 8, width=32, hidden=16, encoder_layers=1, decoder_layers=1, heads=2
    )
    network = model.Detr(size, 3, 4, 0.3, mask_head.MaskHead(size))
    pixels = tf.random.stateless_uniform([2, 90, 70, 3], [0, 0], 0, 255)

    def outputs(pixels, sizes, ids):
        with context.using(context.Context(example_keys(0, 0, np.array(ids)))):
            logits, boxes, features = network(pixels, tf.constant(sizes), training=True)
        return (
            logits[:, 0],
            boxes[:, 0],
            network.mask_head(features, tf.constant([[0, 2]]))[:, :10, :9],
        )

    alone, padded = (
        outputs(pixels[:1, :37, :35], [[37, 35]], [5]),
        outputs(pixels, [[37, 35], [90, 70]], [5, 6]),
    )
    for ours, theirs in zip(alone, padded, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.slow
def test_the_pretrained_model_finds_what_pytorch_finds():
    reference = json.loads((ROOT / "tests/reference/detr.json").read_text())["detections"]
    Path("in").mkdir()
    for path in photographs.JPEGS:
        if path.name in reference:
            shutil.copy(path, "in")
    flags = "--mode predict --inputs in --score_threshold 0.7 --pretrained"
    found = run("detr", flags, hub_model("facebook/detr-resnet-50"))["predictions"]
    found = {Path(entry["file"]).name: entry["detections"] for entry in found}
    for file, expected in reference.items():
        assert len(found[file]) == len(expected) > 0
        for theirs in expected:
            ours = min(
                found[file], key=lambda d: np.abs(np.subtract(d["bbox"], theirs["bbox"])).sum()
            )
            assert ours["category_id"] == theirs["category_id"]
            assert ours["score"] == pytest.approx(theirs["score"], abs=5e-3)
            assert ours["bbox"] == pytest.approx(theirs["bbox"], abs=0.5)


@pytest.mark.slow
def test_r50_has_the_published_size():
    weights = model.Detr(model.SIZES["r50"], 91, 100, 0.1).weights
    assert sum(np.prod(w.shape) for w in weights if "/norm/" not in w.path) == 41_524_768


@pytest.mark.slow
def test_masks_are_learned_predicted_and_exported(tmp_path):
    for split in ("train", "valid"):
        write_coco(tmp_path / "data" / split, coco_content([0, 3]))
    flags = "--masks --noaugment --dropout 0 -bs 2 --micro_batch_size 1 -te 60 -lr 1e-3 --tta_flip"
    run(
        "detr",
        TINY,
        flags,
        "--epochs_between_evals 60 --log_every_steps 10 --data_dir data --model_dir run",
    )
    assert "mask_ap" in records("run", "eval")[-1]
    early, *_, late = records("run", "train")
    assert all(
        late[f"loss_{t}"] < 0.7 * early[f"loss_{t}"]
        for t in ("class", "l1", "aux_giou", "mask_dice")
    )
    run("detr", "--mode predict --inputs data/valid/1.png --score_threshold 0 --model_dir run")
    [found] = json.loads(Path("run/predictions.json").read_text())
    assert {detection["category_id"] for detection in found["detections"]} <= {1, 7, 90}
    assert found["detections"][0]["segmentation"]["size"] == [44, 76]
    assert Image.open(found["picture"]).size == (5 * 76, 5 * 44)
    run("detr", "--mode export --export_dir saved --model_dir run")
    served = serving.serve("saved", images.read_rgb(found["file"])[None], tmp_path)
    best = served["scores"][0].argmax()
    assert served["boxes"][0, best] == pytest.approx(found["detections"][0]["bbox"], abs=1e-3)
    assert served["category_ids"][0, best] == found["detections"][0]["category_id"]


def test_flags_that_repeat_a_default_keep_the_fine_tuning_recipe(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "detr"}')
    given = {"pretrained": str(tmp_path), "detr_size": "r50", "num_queries": 100, "train_epochs": 3}
    settings = DetrSettings.create(given)
    assert (settings.batch_size, settings.image_size) == (2, 480)
    assert DetrSettings.create({**given, "mode": "eval"}).image_size == 800


@pytest.mark.parametrize(
    ("given", "pretrained", "epochs", "head_rate_factor"),
    [
        ({}, "facebook/detr-resnet-50", 16, 10),
        ({"mode": "inspect"}, None, 16, 10),
        ({"pretrained": "none"}, None, 300, 1),
        ({"detr_size": "small"}, None, 300, 1),
        ({"pretrained": "backbone"}, "backbone", 300, 1),
    ],
)
def test_own_files_start_from_the_published_weights(given, pretrained, epochs, head_rate_factor):
    write_text("backbone/config.json", '{"model_type": "resnet"}')
    settings = DetrSettings.create({"data_dir": "data", **given})
    assert (settings.pretrained, settings.train_epochs) == (pretrained, epochs)
    assert settings.head_rate_factor == head_rate_factor


def test_other_queries_do_not_quietly_cost_the_published_weights():
    given = {"data_dir": "data", "num_queries": 300}
    with pytest.raises(UserError, match="published DETR has 100 queries"):
        DetrSettings.create(given)
    assert DetrSettings.create({**given, "pretrained": "none"}).num_queries == 300


@pytest.mark.slow
def test_without_a_way_to_download_them_it_says_so_before_it_starts():
    write_coco(Path("data"), coco_content([1, 2]))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path("empty").absolute())}
    done = processes.finish(processes.PYTHON, "-m official.detr --data_dir data", env=offline)
    assert done.status == 2
    assert "Could not get facebook/detr-resnet-50" in done.output
    assert "none for random weights" in done.output and "Data:" not in done.output
