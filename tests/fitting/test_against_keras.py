"""`api.fit` in each layout gives what Keras's `fit` gives on one device."""

import functools

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

from official import api
from tests.fitting import own_steps, programs  # noqa: F401 (The first adds to the second.)
from tests.fitting.conftest import LAYOUTS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def outcome(model, history):
    optimizers = [each for each in vars(model).values() if isinstance(each, keras.Optimizer)]
    variables = [*model.variables, *(v for each in optimizers for v in each.variables)]
    return history.history, [variable.numpy() for variable in variables]


@functools.cache
def by_keras(name):
    model, arguments = programs.ALL[name]()
    return outcome(model, model.fit(**arguments))


def assert_close(ours, theirs):
    assert list(ours[0]) == list(theirs[0])
    for key in theirs[0]:
        np.testing.assert_allclose(ours[0][key], theirs[0][key], 1e-4, 1e-6, err_msg=key)
    for mine, reference in zip(ours[1], theirs[1], strict=True):
        np.testing.assert_allclose(mine, reference, 1e-4, 1e-5)


# These run on each strategy. The others take turns on two and three workers.
SOME = [
    "text_classifier",
    "gan",
    "python_that_reads_what_a_callback_changes",
    "callbacks_that_decide",
]
PAIRS = [
    (layout, name)
    for layout in LAYOUTS
    for index, name in enumerate(programs.ALL)
    if name in SOME or layout == f"workers_{2 + index % 2}"
]


@pytest.mark.parametrize(("flags", "name"), PAIRS, indirect=["flags"])
def test_weights_optimizers_and_history_are_those_of_keras(name, flags):
    model, arguments = programs.ALL[name]()
    history = api.fit(model, **arguments, **flags)
    assert history is model.history
    assert_close(outcome(model, history), by_keras(name))
    if name == "callbacks_that_decide":
        assert len(history.epoch) < arguments["epochs"]


def test_evaluate_and_predict_are_those_of_keras(flags):
    model, arguments = programs.several_outputs_and_sample_weights()
    data = arguments["x"], arguments["y"]
    options = {"batch_size": 7, "verbose": 0}
    ours = api.evaluate(model, *data, **options, **flags)
    assert ours == pytest.approx(model.evaluate(*data, **options), rel=1e-4)
    predictions = api.predict(model, data[0], batch_size=10, verbose=0, **flags)
    for name, expected in model.predict(data[0], verbose=0).items():
        np.testing.assert_allclose(predictions[name], expected, atol=1e-5)
    assert not model.optimizer.built

    model, arguments = programs.own_fit_and_evaluate()
    x, y = arguments["validation_data"]
    ours = api.evaluate(model, x, y, **options, **flags), api.predict(model, x, **options, **flags)
    assert ours[0] == pytest.approx(model.evaluate(x, y, **options), rel=1e-4)
    np.testing.assert_allclose(ours[1], model.predict(x, **options), atol=1e-5)


LOSSES = [
    lambda reduction: keras.losses.MeanSquaredError(reduction),
    lambda reduction: keras.losses.BinaryCrossentropy(from_logits=True, reduction=reduction),
    lambda reduction: keras.losses.CosineSimilarity(reduction=reduction),
    lambda _: lambda y, p: ops.mean(ops.abs(y - p) * (1 + y)),
    lambda _: lambda y, p: ops.sqrt(ops.mean(ops.square(y - p))),
    lambda _: lambda y, p: ops.mean(ops.square(y - p), -1) / (1 + ops.mean(y)),
]


@settings(max_examples=12)
@given(
    st.integers(0, 2**16),
    st.sampled_from(LOSSES),
    st.sampled_from(["sum_over_batch_size", "sum", "mean_with_sample_weight"]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.tuples(st.integers(3, 11), st.integers(2, 6), st.none() | st.integers(1, 3)),
)
def test_random_models_losses_weights_and_masks(two, seed, loss, reduction, switches, sizes):
    is_masked, is_weighted, is_regularized = switches
    examples, batch_size, micro_batch_size = sizes
    rng = np.random.default_rng(seed)
    x = rng.normal(size=[examples, 3, 2]) * (rng.random([examples, 3, 1]) < 0.7)
    y = rng.random([examples, 3, 2])
    weights = rng.random([examples, 3]) if is_weighted else None

    def train(fit):
        keras.utils.set_random_seed(seed)
        penalty = "l2" if is_regularized else None
        hidden = [layers.Dense(3, "tanh", activity_regularizer=penalty) for _ in range(seed % 3)]
        mask = [layers.Masking()] * is_masked
        last = layers.Dense(2, bias_initializer="ones")
        model = keras.Sequential([keras.Input([3, 2]), *mask, *hidden, last])
        model.compile(keras.optimizers.SGD(0.02, 0.5), loss(reduction), weighted_metrics=["mae"])
        history = fit(model, x, y, batch_size, 2, 0, shuffle=False, sample_weight=weights)
        return outcome(model, history)

    ours = train(functools.partial(api.fit, micro_batch_size=micro_batch_size, **two))
    assert_close(ours, train(lambda model, *given, **named: model.fit(*given, **named)))


def test_freezing_and_then_fine_tuning_with_averages_and_accumulation(two):
    def train(fit):
        model, arguments = programs.siamese_with_shared_batch_norm()
        for is_frozen in (True, False):
            model.layers[2].layers[1].trainable = not is_frozen
            optimizer = keras.optimizers.SGD(0.05, use_ema=True, gradient_accumulation_steps=2)
            model.compile(optimizer, "mse")
            history = fit(model, **arguments)
        return outcome(model, history)

    assert_close(train(functools.partial(api.fit, **two)), train(keras.Model.fit))
