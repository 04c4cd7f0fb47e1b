"""What is random in a task is the same in every layout, or is refused."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

from official.errors import UserError
from tests.support import run
from tests.support.toy import ToySettings, slope, source, toy


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnySize(ToySettings):
    """Its micro-batches follow the hardware."""

    micro_batch_size: int | None = None


def noise(shape):
    draws = [
        tf.random.uniform(shape),
        tf.random.normal(shape),
        tf.random.gamma(shape, 2.0),
        tf.cast(tf.random.uniform(shape, 0, 9, tf.int32), tf.float32),
    ]
    return tf.cond(tf.random.uniform([]) < 0.5, lambda: sum(draws), lambda: tf.random.normal(shape))


def noisy(model, batch):
    return noise(tf.shape(batch["x"])) * model.w


def trained(classes, *flags):
    run(classes, *flags)
    return float(classes[1].last.model.w.numpy())


@pytest.mark.parametrize("where", ["model", "source"])
def test_tf_random_gives_the_same_bits_in_every_layout_and_after_a_stop(where):
    data = source(x=np.zeros(8))
    classes = toy(noisy, data)
    if where == "source":
        classes = toy(slope, data.map(lambda example, key: {"x": noise([])}))
    flags = "--deterministic -te 2"
    expected = trained(classes, flags, "--model_dir one")
    assert trained(classes, flags, "--model_dir three --num_gpus 3") == expected
    run(classes, flags, "--model_dir stopped --max_train_steps 1")
    assert trained(classes, flags, "--model_dir stopped --num_gpus 2") == expected
    assert trained(classes, flags, "--model_dir other --seed 1") != expected


@pytest.mark.parametrize("where", ["model", "source", "one in each"])
def test_its_numbers_are_independent_and_have_their_distribution(where):
    """One step at the rate 1 leaves minus the mean of (a - b)^2, which is 1/6 for uniform ones."""

    def difference(drawn):
        return drawn - tf.random.uniform(tf.shape(drawn))

    def squares(shape):
        return difference(tf.random.uniform(shape)) ** 2

    data = source(x=np.zeros(4000))
    classes = toy(lambda model, batch: squares(tf.shape(batch["x"])) * model.w, data)
    if where == "source":
        classes = toy(slope, data.map(lambda example, key: {"x": squares([])}))
    if where == "one in each":
        data = data.map(lambda example, key: {"x": tf.random.uniform([])})
        classes = toy(lambda model, batch: difference(batch["x"]) ** 2 * model.w, data)
    assert trained(classes, "-bs 4000 --micro_batch_size 4") == pytest.approx(-1 / 6, abs=0.01)


def test_draws_in_the_model_need_one_size_of_micro_batch():
    _, task = toy(noisy, source(x=np.zeros(8)))
    with pytest.raises(UserError, match=r"follows the hardware\. Give --micro_batch_size"):
        run((AnySize, task))
    sizes = "--micro_batch_size 2"
    one = trained((AnySize, task), sizes, "--model_dir one")
    assert trained((AnySize, task), sizes, "--model_dir two -ng 2") == pytest.approx(one, rel=1e-6)


def in_a_loop():
    return tf.map_fn(lambda _: tf.random.uniform([]), tf.zeros([2]))[0]


GENERATOR = tf.random.Generator.from_seed(1)


@pytest.mark.parametrize("where", ["model", "source"])
@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (in_a_loop, "tf.random draws inside a loop"),
        (lambda: tf.random.poisson([], 3.0), "the op RandomPoissonV2"),
        (lambda: GENERATOR.uniform([]), "the op RngReadAndSkip"),
    ],
)
def test_a_draw_that_cannot_get_a_key_is_refused(where, draw, cause):
    data = source(x=[1, 2])
    classes = toy(lambda model, batch: batch["x"] * draw() * model.w, data)
    if where == "source":
        classes = toy(slope, data.map(lambda example, key: {"x": draw()}))
    with pytest.raises(UserError, match=cause):
        run(classes)


def test_so_is_a_random_layer_of_keras_in_a_source():
    layer = keras.layers.GaussianNoise(1.0)
    data = source(x=[1, 2]).map(lambda example, key: {"x": layer(example["x"], training=True)})
    with pytest.raises(UserError, match="changes a variable"):
        run(toy(slope, data))
