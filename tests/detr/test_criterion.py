import ast
import math
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from official.detr import criterion
from tests.detr.scenarios import SPLIT_CASES
from tests.detr.support import CASES, TERMS, arrays_of
from tests.support import layouts


def evaluate(case, parts):
    """Scores each part of the batch alone, and divides the totals."""
    sums, normalizers, matches = [], [], []
    for rows in np.array_split(np.arange(len(case["logits"])), parts):
        own = {name: tf.constant(array[rows]) for name, array in arrays_of(case).items()}
        targets = criterion.Targets(own["labels"], own["true_boxes"], own["counts"])
        matched = criterion.match(own["logits"], own["boxes"], targets)
        sums.append(criterion.box_and_class_losses(own["logits"], own["boxes"], targets, matched))
        normalizers.append(criterion.normalizers(own["counts"], own["logits"].shape[1]))
        matches += list(matched.numpy())
    totals = [
        {t: sum(np.sum(part[t]) for part in kind) for t in TERMS} for kind in (sums, normalizers)
    ]
    return {t: totals[0][t] / totals[1][t] if totals[1][t] else 0 for t in TERMS}, matches


@pytest.mark.parametrize("parts", [1, 2, 3, 4])
@pytest.mark.parametrize("name", CASES)
def test_losses_and_matchings_are_the_references(name, parts):
    case, expected = CASES[name], CASES[name]["expected"]
    losses, matches = evaluate(case, parts)
    assert losses == pytest.approx(
        {term: expected[theirs] for term, theirs in TERMS.items()}, abs=1e-5
    )
    assert [
        {"query_indices": np.flatnonzero(m >= 0).tolist(), "target_indices": m[m >= 0].tolist()}
        for m in matches
    ] == expected["matching"]
    errors = criterion.cardinality_error(tf.constant(case["logits"]), case["box_counts"])
    assert np.mean(errors) == expected["cardinality_error"]


@pytest.mark.parametrize("name", SPLIT_CASES)
@pytest.mark.parametrize("layout", layouts.WITH_CASES)
def test_a_real_step_reports_the_reference_loss(observed, layout, name):
    assert observed(layout)[name]["loss"] == pytest.approx(
        CASES[name]["expected"]["loss_total"], abs=1e-5
    )


BOX, NOTHING = [0.5, 0.5, 0.2, 0.2], {"labels": [], "boxes": []}


def test_one_box_in_the_global_batch():
    case = {
        "logits": [[[0, 0]]] * 2,
        "boxes": [[[0.6, 0.6, 0.3, 0.3]]] * 2,
        "targets": [{"labels": [0], "boxes": [BOX]}, NOTHING],
    }
    assert evaluate(case, 2)[0]["l1"] == pytest.approx(0.4)


def test_the_class_denominator_is_global():
    one, three = math.log(math.e - 1), math.log(math.e**3 - 1)
    case = {
        "logits": [[[0, one]] * 2, [[three, 0]] * 2],
        "boxes": [[BOX] * 2] * 2,
        "targets": [{"labels": [0, 0], "boxes": [BOX] * 2}, NOTHING],
    }
    assert evaluate(case, 2)[0]["class"] == pytest.approx(1.181818, abs=1e-5)


def test_an_image_without_boxes():
    case = {"logits": [[[0] * 4] * 2], "boxes": [[BOX] * 2], "targets": [NOTHING]}
    assert evaluate(case, 1)[0] == pytest.approx({"class": math.log(4), "l1": 0, "giou": 0})
    predicted = [tf.Variable(np.float32(case[name])) for name in ("logits", "boxes")]
    targets = criterion.Targets(tf.zeros([1, 0], tf.int32), tf.zeros([1, 0, 4]), tf.constant([0]))
    with tf.GradientTape() as tape:
        sums = criterion.box_and_class_losses(
            *predicted, targets, criterion.match(*predicted, targets)
        )
    assert all(np.isfinite(gradient).all() for gradient in tape.gradient(sums, predicted))


def test_mask_losses_leave_padding_out():
    logits, masks, valid = (
        tf.constant([[[0.0, 0, 9]]]),
        tf.constant([[[1.0, 0, 0]]]),
        tf.constant([[[1.0, 1, 0]]]),
    )
    losses = criterion.mask_losses(logits, masks, valid)
    assert losses["mask_focal"][0].numpy() == pytest.approx(
        (0.25 + 0.75) * 0.5**2 * math.log(2) / 2
    )
    assert losses["mask_dice"][0].numpy() == pytest.approx(1 - (2 * 0.5 + 1) / (1 + 1 + 1))


def test_the_file_can_be_copied_alone():
    nodes = list(ast.walk(ast.parse(Path(criterion.__file__).read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {node.names[0].name for node in nodes if isinstance(node, ast.Import)}
    assert imported == {"typing", "numpy", "tensorflow", "scipy.optimize"}
