import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics

from official.datasets.source import ArraySource
from official.unet import metrics as scores
from official.unet.criterion import Criterion
from official.unet.settings import UNetSettings
from tests.support import records, run
from tests.support.toy import toy


def reports(masks, logits, weights=None):
    """Given logits, scored by two replicas: in training, and in evaluation."""
    logits = np.float32(logits)[:, None]
    weights = weights or [1.0] * logits.shape[-1]
    data = ArraySource(mask=np.uint8(masks)[:, None], logits=logits)

    criterion = Criterion(UNetSettings(), weights)

    def forward(task, batch, training):
        logits = batch["logits"] + 0 * task.model.w
        return criterion.outputs(criterion.sum_over_pixels(logits, batch["mask"]))

    classes = toy(
        None,
        data,
        data,
        forward=forward,
        normalizers=lambda _, batch: criterion.normalizers(batch["mask"]),
        summarize=lambda _, sums, *__: scores.summarize(sums, "abcd"[: len(weights)]),
    )
    results = run(classes, "-ng 2 --model_dir run")
    return results["eval"], records("run", "train")[0]


def certain(predictions, classes=2):
    return 9 * np.eye(classes)[predictions]


def test_the_per_image_mean_is_the_same_in_every_report():
    predictions = [[0, 0, 1, 1], [0, 1, 0, 1], [1, 0, 1, 0], [1, 1, 0, 0]]  # Dice 1, 0.5, 0.5, 0.
    found = reports([[0, 0, 1, 1]] * 4, certain(predictions))
    assert [report["per_image_dice"] for report in found] == [0.5, 0.5]


def test_pooled_and_per_image_dice_have_different_names():
    masks = [[1] + [0] * 7, [1] * 4 + [0] * 4]
    row = reports(masks, certain([[1] + [0] * 7, [0] * 4 + [1] * 4]))[0]["per_class"]["b"]
    assert (row["dice"], row["per_image_dice"]) == (0.2, 0.5)


def test_cross_entropy_is_over_the_global_count_of_valid_pixels():
    logits = [[[0, np.log(np.exp(loss) - 1)]] * 3 for loss in (2, 6)]
    for report in reports([[0, 255, 255], [0, 0, 0]], logits):
        assert report["loss_cross_entropy"] == pytest.approx(5)


def test_with_every_pixel_ignored_the_loss_is_zero():
    assert [report["loss"] for report in reports([[255] * 3] * 2, np.ones((2, 3, 2)))] == [0, 0]


def test_an_absent_class_does_not_lower_the_mean(capsys):
    result, _ = reports([[0, 2], [2, 2]], certain([[0, 2], [2, 2]], 3))
    assert (result["mean_iou"], result["dice"], result["per_class"]["b"]["iou"]) == (1, 1, None)
    assert "absent" in capsys.readouterr().out


def test_a_cell_counts_past_what_float32_can():
    values = tf.zeros([1, 1, 2**24 + 1], tf.int64)
    assert scores._histograms(values, values == 0, 1).numpy().tolist() == [[16_777_217]]


def test_metrics_and_losses_agree_with_scikit_learn():
    random = np.random.RandomState(0)
    masks, logits = random.choice([0, 1, 2, 3, 255], (4, 50)), random.normal(size=(4, 50, 4))
    weights = [0.5, 1.0, 2.0, 3.0]
    result, _ = reports(masks, logits, weights)
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    valid = masks != 255
    true, predicted = masks[valid], logits.argmax(-1)[valid]
    soft = [
        1 - 2 * p[m == c, c].sum() / (p[m != 255, c].sum() + (m == c).sum())
        for m, p in zip(masks, probabilities, strict=True)
        for c in range(4)
    ]
    expected = {
        "dice": metrics.f1_score(true, predicted, average="macro"),
        "mean_iou": metrics.jaccard_score(true, predicted, average="macro"),
        "pixel_accuracy": metrics.accuracy_score(true, predicted),
        "loss_cross_entropy": metrics.log_loss(
            true, probabilities[valid], sample_weight=np.take(weights, true)
        ),
        "loss_dice": np.mean(soft),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-5)
