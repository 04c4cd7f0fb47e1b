from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.resnet.scenarios import ROWS
from tests.support import layouts


@pytest.mark.parametrize("layout", layouts.WITH_MODELS)
def test_twenty_steps_give_one_hash_with_bad_files_left_out(observed, layout):
    ours, reference = observed(layout)["resnet"], observed("one_device")["resnet"]
    assert (ours["step"], ours["eval"]["examples"]) == (20, 6)
    layouts.assert_same_run(ours, reference)
    assert [Path(name).name for name in ours["skipped_files"]] == ["cut.jpg", "empty.png"]


@pytest.mark.parametrize("layout", layouts.WITH_MODELS)
def test_a_bad_file_is_named_on_every_worker(observed, layout):
    [message] = set(observed(layout)["bad_file"])
    assert "cut.jpg cannot be read" in message


@pytest.mark.parametrize("layout", layouts.WITH_CASES)
def test_sync_bn_is_batch_norm_over_the_whole_batch(observed, layout):
    weights = [tf.Variable(w) for w in (np.eye(2), np.ones(2), np.zeros(2))]
    with tf.GradientTape() as tape:
        x = ROWS @ weights[0]
        mean, variance = tf.nn.moments(x, 0)
        loss = (
            tf.reduce_sum(((x - mean) / tf.sqrt(variance + 1e-5) * weights[1] + weights[2]) ** 3)
            / 5
        )
    expected = [w - g for w, g in zip(weights, tape.gradient(loss, weights), strict=True)]
    expected += [ROWS.mean(0), ROWS.var(0, ddof=1)]  # The first step replaces the averages.
    for ours, theirs in zip(observed(layout)["sync_bn"], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
