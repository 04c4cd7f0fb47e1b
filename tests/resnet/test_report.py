"""What ResNet says of each class, and how classes are weighted."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from official.errors import UserError
from official.outputs import confusion_matrix
from official.run.checkpoints import Checkpoints, decode
from official.training import class_report, class_weights, classification
from tests.datasets.writers import write_class_folders
from tests.support import run


def report(labels, logits, names):
    records = classification.records(tf.constant(logits, tf.float32), tf.constant(labels))
    records = {name: np.array(rows) for name, rows in records.items()}
    return class_report.summarize(records | {"id": np.arange(len(labels))}, names, "{}.png".format)


def test_classes_that_are_never_right_show():
    labels = np.repeat([0, 1, 2, 3], [200, 100, 30, 12])
    logits = np.eye(5)[np.where(labels < 2, labels, 0)]
    logits[305] *= 3
    summary = report(labels, logits, list("abcde"))
    assert summary["balanced_accuracy"] == 0.5
    assert summary["per_class"]["a"] == {"examples": 200, "recall": 1, "precision": 200 / 242}
    assert summary["per_class"]["d"] == {"examples": 12, "recall": 0, "precision": None}
    assert summary["per_class"]["e"] == {"examples": 0, "recall": None, "precision": None}
    assert summary["confusion"] == {
        "a": {"a": 200},
        "b": {"b": 100},
        "c": {"a": 30},
        "d": {"a": 12},
    }
    probability = pytest.approx(np.exp(3) / (np.exp(3) + 4))
    worst = {"file": "305.png", "label": "c", "predicted": "a", "probability": probability}
    assert summary["worst_mistakes"][0] == worst


def test_ties_are_wrong_as_in_the_accuracy_and_twin_names_stay_apart():
    summary = report([0, 1], [[0, 0], [np.nan, 1]], ["crane", "crane"])
    assert summary["confusion"] == {"crane (0)": {"crane (1)": 1}, "crane (1)": {"crane (0)": 1}}
    json.dumps(summary, allow_nan=False)


def test_of_many_classes_the_most_confused_are_drawn():
    names = [str(label) for label in range(500)]
    confusion = {name: {name: 1} for name in names} | {"499": {"0": 3}}
    pixels = np.asarray(confusion_matrix.draw(confusion, names))
    assert max(pixels.shape) < 2000
    rows, columns = np.nonzero((pixels == confusion_matrix._WRONG).all(axis=-1))
    assert (rows.min() > 0.9 * len(pixels), columns.max() < 200) == (True, True)


def test_a_weighted_loss_and_its_gradient_are_those_of_the_formula():
    logits = tf.Variable(np.random.RandomState(0).normal(size=[3, 3]), dtype=tf.float32)
    labels, weights = tf.constant([0, 2, 2]), [3.0, 1.0, 0.5]
    targets = tf.constant([[0.6, 0.4, 0], [0, 0, 1], [0.25, 0, 0.75]])
    with tf.GradientTape(persistent=True) as tape:
        [ours] = classification.outputs(
            logits, labels, targets=targets, weights=weights
        ).losses.values()
        expected = -tf.reduce_sum(targets * weights * tf.nn.log_softmax(logits), axis=1)
    np.testing.assert_allclose(ours, expected, atol=1e-6)
    np.testing.assert_allclose(
        tape.gradient(ours, logits), tape.gradient(expected, logits), atol=1e-6
    )
    assert list(classification.normalizers(labels, weights)["cross_entropy"]) == [3, 0.5, 0.5]


def test_automatic_weights():
    assert class_weights.resolve("auto", 3, [30, 10, 0], power=1) == [0.6667, 2, 2]
    assert class_weights.resolve("auto", 2, [9, 1], power=0.5) == [0.8333, 2.5]
    with pytest.raises(UserError, match="Give numbers"):
        class_weights.resolve("auto", 2, None, power=1)


@pytest.mark.slow
def test_a_run_reports_its_classes_and_others_get_a_new_head(tmp_path, capsys):
    write_class_folders(tmp_path / "pets", train=2, val=2)
    write_class_folders(tmp_path / "pets", classes=["cat"], train=6)
    flags = "--resnet_size 9 --image_size 16 -te 1 --class_weights auto --monitor loss --tta_flip"
    evaluation = run("resnet", "--data_dir pets --model_dir first", flags)["eval"]
    assert "top5_accuracy" not in evaluation
    assert [row["examples"] for row in evaluation["per_class"].values()] == [2, 2]
    assert len(evaluation["worst_mistakes"]) == 4 * (1 - evaluation["accuracy"])
    for mistake in evaluation["worst_mistakes"]:
        assert mistake["file"] in (f"val/{mistake['label']}/{index}.jpg" for index in "01")
    assert "recall" in capsys.readouterr().out
    assert Image.open("first/confusion_matrix.png").height > 200
    assert json.loads(Path("first/config.json").read_text())["data"]["facts"]["class_counts"] == [
        6,
        2,
    ]
    first, progress = decode(Checkpoints(Path("first")).read())
    assert progress["best_score"] == -evaluation["loss"]

    photo = Image.open("pets/val/cat/0.jpg").resize((16, 16))
    Path("mirrored").mkdir()
    photo.save("mirrored/a.png")
    photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save("mirrored/b.png")
    plain, mirrored = run("resnet", "--mode predict --inputs mirrored --model_dir first")[
        "predictions"
    ]
    assert plain["top"] == mirrored["top"]

    write_class_folders(tmp_path / "fruit", classes=["apple", "pear"], train=1, val=1)
    for data, keeps_head in (("pets", True), ("fruit", False)):
        run(
            "resnet",
            "--pretrained first --max_train_steps 0 --data_dir",
            data,
            "--model_dir",
            f"on_{data}",
        )
        second, _ = decode(Checkpoints(Path(f"on_{data}")).read())
        assert np.array_equal(first["model/head/kernel"], second["model/head/kernel"]) == keeps_head
