from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.datasets import digits, order
from official.layers import augment, context
from official.mnist import model
from official.run.checkpoints import Checkpoints, decode
from tests.mnist.scenarios import FIFTY_STEPS
from tests.support import layouts, run


@pytest.mark.parametrize("layout", layouts.ALL)
def test_fifty_steps_give_one_hash_and_one_evaluation(observed, layout):
    ours, reference = observed(layout)["mnist"], observed("one_device")["mnist"]
    assert (ours["step"], ours["num_replicas"]) == (50, layouts.replicas(layout))
    layouts.assert_same_run(ours, reference)
    assert ours["eval"]["accuracy"] > 0.3


def test_a_run_stopped_mid_epoch_finishes_in_another_layout(observed):
    moved, reference = observed(layouts.FINISHES)["mnist_moved"], observed("one_device")["mnist"]
    assert observed(layouts.STOPS)["mnist_moved"]["step"] == 23
    layouts.assert_same_run(moved, reference)


@pytest.mark.slow
def test_another_seed_gives_another_hash(observed):
    other = run("mnist", FIFTY_STEPS, 50, "--seed 1")
    assert other["weights_sha256"] != observed("one_device")["mnist"]["weights_sha256"]


@pytest.fixture(scope="module")
def plain_step():
    """The first weights, and their gradient from one tape over the whole batch."""
    keras.utils.set_random_seed(0)
    network, train = model.build(), digits.read_splits()["train"]
    ids = order.epoch_order(0, 0, 4000)[:50]
    with context.using(context.Context(order.example_keys(0, 0, ids))), tf.GradientTape() as tape:
        images = augment.shift_and_flip(tf.constant(train.images[ids]), 2, flip=False)
        logits = network(tf.cast(images, tf.float32), training=True)
        loss = keras.losses.SparseCategoricalCrossentropy(True)(train.labels[ids], logits)
    gradients = tape.gradient(loss, network.weights)
    return {w.path: (w.numpy(), g.numpy()) for w, g in zip(network.weights, gradients, strict=True)}


@pytest.mark.parametrize("layout", layouts.ALL)
def test_one_sgd_step_is_that_of_a_plain_tape(observed, plain_step, layout):
    after, _ = decode(Checkpoints(Path(observed(layout)["mnist_sgd"])).read())
    errors = [
        np.linalg.norm(before - after[f"model/{name}"] - gradient) / np.linalg.norm(gradient)
        for name, (before, gradient) in plain_step.items()
    ]
    assert max(errors) < 1e-5
