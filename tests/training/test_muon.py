"""Muon, against its definition by the singular value decomposition."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import run
from tests.support.toy import source, toy

SHAPE = (3, 3, 2, 4)
START, SLOPE = np.random.RandomState(0).normal(size=(2, *SHAPE))


class Convolution(keras.Model):
    def __init__(self):
        super().__init__(name="convolution")
        self.kernel = self.add_weight(SHAPE, lambda *_, **__: START.astype("f"), name="kernel")
        self.bias = self.add_weight((), "zeros", name="bias")
        self.built = True


def loss(model, batch):
    distance = tf.reduce_sum(tf.square(model.kernel - SLOPE.astype("f"))) / 2
    return batch["x"] * (distance + model.bias)


def orthogonalized(kernel):
    left, values, right = np.linalg.svd(kernel.reshape(-1, SHAPE[-1]), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).reshape(SHAPE)


@pytest.mark.parametrize("replicas", [1, 2])
def test_kernels_take_orthogonal_steps_and_the_rest_nesterovs(replicas):
    classes = toy(loss, source(x=[1] * 4), model=Convolution)
    run(classes, "-te 3 -lr 0.5 --weight_decay 0.01 --optimizer muon -ng", replicas)

    kernel, momentum = START, 0
    for _ in range(3):
        gradient = kernel - SLOPE
        momentum = 0.7 * momentum + gradient
        kernel = kernel - 0.5 * (0.15 * orthogonalized(gradient + 0.7 * momentum) + 0.1 * kernel)
    model = classes[1].last.model
    np.testing.assert_allclose(model.kernel.numpy(), kernel, atol=1e-5)
    assert model.bias.numpy() == pytest.approx(-0.5 * (1.9 + 2.71 + 3.439))


def test_its_bits_are_the_same_in_another_layout_and_after_a_resume():
    classes = toy(loss, source(x=[1, 2, 3, 4]), model=Convolution)
    flags = "-te 4 -lr 0.1 --optimizer muon --deterministic"
    whole = run(classes, flags, "--model_dir whole")
    run(classes, flags, "--model_dir parts --max_train_steps 2")
    assert run(classes, "--model_dir parts -ng 3")["weights_sha256"] == whole["weights_sha256"]
