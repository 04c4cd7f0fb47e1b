"""Beside tf-models-official. `.ci/install-garden` makes the environment for these."""

import importlib.util
import json

import numpy as np
import pytest
import tensorflow as tf

from official.detr import criterion
from tests.support import processes
from tests.support.processes import PYTHON

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("orbit"), reason="needs the extra `garden`; see .ci/install-garden"
)


def test_an_experiment_trains_to_equal_weights_on_both_ranks(tmp_path):
    processes.require_horovod()
    launch = (PYTHON, "-m horovod.runner.launch --gloo -np 2")
    done = processes.finish(*launch, PYTHON, "-m tests.garden.experiment", tmp_path, timeout=600)
    assert done.status == 0, done.output
    first, second = (np.load(tmp_path / f"{rank}/weights.npz") for rank in range(2))
    assert json.loads((tmp_path / "0/seen.json").read_text()) == [2, len(first)]
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])


@pytest.mark.parametrize("seed", range(3))
def test_detr_losses_are_the_gardens(seed):
    from official.projects.detr.configs import detr
    from official.projects.detr.tasks.detection import DetectionTask

    random, queries, classes = np.random.RandomState(seed), 6, 4
    counts = np.array([0, 1, 3, 6], np.int32)
    logits = random.randn(4, queries, classes + 1).astype(np.float32)
    boxes, true_boxes = random.uniform(0.2, 0.6, [2, 4, queries, 4]).astype(np.float32)
    labels = random.randint(0, classes, [4, queries], np.int32)
    targets = criterion.Targets(*map(tf.constant, (labels, true_boxes, counts)))
    predicted = tf.constant(logits), tf.constant(boxes)
    sums = criterion.box_and_class_losses(*predicted, targets, criterion.match(*predicted, targets))
    parts = criterion.normalizers(counts, queries)
    ours = [criterion.WEIGHTS[t] * np.sum(sums[t]) / np.sum(parts[t]) for t in sums]

    # The Garden has "no object" first, and pads the targets with it.
    is_real = np.arange(queries) < counts[:, None]
    _, *theirs = DetectionTask(detr.DetrTask()).build_losses(
        {"cls_outputs": tf.roll(logits, 1, -1), "box_outputs": predicted[1]},
        {"classes": tf.constant((labels + 1) * is_real), "boxes": targets.boxes},
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
