"""Keras programs with known answers, and what the data and the callbacks must see."""

import collections
import contextlib
import csv
import itertools
import math
import os
import re
import signal
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from PIL import Image

from official import api
from official.engine.observers import input_watch
from official.errors import RunError, Stopped, UserError
from official.keras_fit import feeding, fused_norm
from official.layers import keyed
from official.layers.batch_norm import BatchNorm
from tests.fitting import own_steps, programs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
X = np.float32([[1], [2], [3]])


def line(optimizer="sgd", loss="mse", **options):
    model = keras.Sequential([keras.Input([1]), layers.Dense(1, kernel_initializer="zeros")])
    model.compile(optimizer, loss, **options)
    return model


def counter(size):
    """A model whose weight i falls by 1 whenever it trains on the input i."""
    table = layers.Embedding(size, 1, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input([], dtype="int64"), table])
    model.compile(keras.optimizers.SGD(1.0), lambda _, values: ops.sum(values))
    return model


def test_each_element_of_an_unseeded_shuffle_is_made_once_and_used_once(staying):
    made = collections.Counter()

    def ids():
        for number in range(101):
            made[number] += 1
            yield number, 0

    scalars = (tf.TensorSpec([], tf.int64),) * 2
    data = tf.data.Dataset.from_generator(ids, output_signature=scalars).shuffle(101).batch(12)
    model = counter(101)
    api.fit(model, data, epochs=2, verbose=0, num_workers=3)
    assert made == dict.fromkeys(range(101), 2)
    assert model.get_weights()[0].ravel().tolist() == [-2] * 101


def test_dice_over_two_workers_is_that_of_the_batch(staying):
    """Image A has an overlap of 1 and sizes of 2 in all; image B has 0 and 8."""
    masks = np.float32([[1, 0, 0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0, 0, 0]])
    predictions = np.float32([masks[0], 1 - masks[1]])
    start = keras.initializers.Constant(predictions)
    table = layers.Embedding(2, 8, embeddings_initializer=start)
    model = keras.Sequential([keras.Input([], dtype="int64"), table])
    model.compile(keras.optimizers.SGD(1.0), programs.dice, metrics=[programs.dice])
    history = api.fit(model, np.arange(2), masks, verbose=0, num_workers=3).history
    assert history == {"dice": [pytest.approx(0.2)], "loss": [pytest.approx(0.2)]}
    gradient = 2 * masks / 10 - 2 * 1 / 10**2
    assert predictions - model.get_weights()[0] == pytest.approx(gradient, abs=1e-6)


def test_void_labels_do_not_count(two):
    model = keras.Sequential([keras.Input([1]), layers.Dense(2, kernel_initializer="zeros")])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True, ignore_class=255))
    history = api.fit(model, np.ones([4, 1]), np.array([255, 255, 255, 1]), verbose=0, **two)
    assert history.history["loss"] == pytest.approx([math.log(2)])


def test_the_compiled_optimizer_trains_and_a_second_fit_goes_on(two):
    model, reference = line(keras.optimizers.RMSprop(0.5)), line(keras.optimizers.RMSprop(0.5))
    api.fit(model, X, 2 * X, verbose=0, **two)
    assert model.get_weights()[0].item() == pytest.approx(0.5 / math.sqrt(1 - 0.9))
    model.fit(X, 2 * X, verbose=0)  # It leaves Keras's graphs and history on the model.
    api.fit(model, X, 2 * X, verbose=0, **two)
    reference.fit(X, 2 * X, epochs=3, verbose=0)
    assert model.get_weights()[0] == pytest.approx(reference.get_weights()[0])


def test_stock_dropout_gives_each_example_and_step_another_mask(two):
    """The weight of each example and unit falls by 2 in a step that does not drop it."""
    table = layers.Embedding(4, 64, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input([], dtype="int64"), table, layers.Dropout(0.5)])
    model.compile(keras.optimizers.SGD(1.0), lambda _, values: ops.sum(values))
    seen = [model.get_weights()[0]]
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.extend(model.get_weights()))
    arguments = dict(verbose=0, callbacks=[note], shuffle=False, micro_batch_size=2, **two)
    for epochs in (2, 1):
        api.fit(model, np.arange(4), np.zeros(4), epochs=epochs, **arguments)
    masks = np.diff(seen, axis=0).reshape(12, 64)
    assert set(masks.ravel()) == {0, -2}
    assert min((a != b).sum() for a, b in itertools.combinations(masks, 2)) > 12


def counter_with_its_own_optimizer(size):
    """As in Keras's example of a GAN, `model.optimizer` is never used."""

    def step(self, data):
        with tf.GradientTape() as tape:
            loss = ops.sum(self.table(data[0]))
        own_steps.descend(self.own["table"], tape, loss, self.table.trainable_weights)
        return {"loss": loss}

    return own_steps.WithStep(step, table=counter(size), own={"table": keras.optimizers.SGD(1.0)})


@pytest.mark.parametrize("make", [counter, counter_with_its_own_optimizer])
def test_each_call_shuffles_and_draws_anew(make, two):
    model, orders = make(8), []
    table = getattr(model, "table", model)
    for _ in range(2):
        before = table.get_weights()[0]
        api.fit(model, np.arange(8), np.zeros(8), 1, steps_per_epoch=4, verbose=0, **two)
        orders.append(np.flatnonzero(table.get_weights()[0] - before).tolist())
    assert orders[0] != orders[1] and len(orders[0]) == len(orders[1]) == 4

    inputs = keras.Input([64])
    model = keras.Model(inputs, layers.Dropout(0.5)(inputs, training=True))
    first, second = (api.predict(model, np.ones([2, 64]), verbose=0, **two) for _ in range(2))
    assert (first != second).sum() > 24


def test_a_py_dataset_hears_of_each_epoch_however_short(two):
    class Shifting(keras.utils.PyDataset):
        num_batches = 100
        epoch = -1  # As in Keras, an end comes first.

        def __getitem__(self, index):
            return np.array([self.epoch]), np.zeros(1)

        def on_epoch_end(self):
            self.epoch += 1

    model = counter(3)
    api.fit(model, Shifting(), epochs=3, steps_per_epoch=2, verbose=0, **two)
    assert model.get_weights()[0].ravel().tolist() == [-2, -2, -2]


def test_an_error_in_a_callback_leaves_the_trained_weights(two):
    model = counter(3)
    fail = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: 1 / (batch - 1))
    with pytest.raises(ZeroDivisionError):
        api.fit(model, np.arange(3), np.zeros(3), 1, shuffle=False, callbacks=[fail], **two)
    assert model.get_weights()[0].ravel().tolist() == [-1, -1, 0]


def test_another_fit_is_not_taken_for_a_resume(two, capsys):
    def fit(rate=0.01, y=X, **more):
        return api.fit(line(keras.optimizers.SGD(rate)), X, y, model_dir="run", **more, **two)

    assert fit(epochs=2, max_train_steps=1).epoch == [0]
    assert fit().epoch == [0]
    assert "holds a finished run" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"had the learning_rate 0\.00999.*, and not 0\.5"):
        fit(rate=0.5, epochs=2)
    with pytest.raises(UserError, match="a run on other arrays"):
        fit(y=2 * X, epochs=2)


def test_layers_with_one_seed_draw_alike(two):
    inputs = keras.Input([2, 2, 1])
    flipped = [layers.RandomFlip(seed=seed)(inputs) for seed in (1, 1, 2)]
    errors = ops.stack([ops.sum(ops.abs(flipped[0] - other), (1, 2, 3)) for other in flipped], 1)
    model = keras.Model(inputs, layers.Dense(3, kernel_initializer="zeros")(errors) + errors)
    same, other = (lambda _, p, i=i: p[:, i] for i in (1, 2))
    wrappers = [
        keras.metrics.MeanMetricWrapper(f, n) for f, n in ((same, "same"), (other, "other"))
    ]
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=wrappers)
    x = np.random.default_rng(0).random([16, 2, 2, 1])
    history = api.fit(model, x, np.zeros([16, 3]), verbose=0, micro_batch_size=8, **two).history
    assert history["same"] == [0] and history["other"][0] > 0.1


@pytest.mark.parametrize("size", [None, 32])
def test_batch_norm_takes_groups_only_of_a_size_that_is_given(size, two, capsys):
    norm = layers.BatchNormalization(momentum=0)
    model = keras.Sequential([keras.Input([1]), norm])
    model.compile(keras.optimizers.SGD(1.0), lambda y, outputs: ops.mean(y * outputs))
    x = np.arange(70.0)[:, None]
    api.fit(model, x, x, batch_size=70, shuffle=False, verbose=2, micro_batch_size=size, **two)
    groups = np.split(x, [32, 64] if size else [])
    variance = sum(len(group) * np.var(group) for group in groups) / 70
    assert float(norm.moving_variance[0]) == pytest.approx(variance, rel=1e-4)
    assert float(norm.moving_mean[0]) == pytest.approx(34.5)
    of_scale = sum(len(g) * np.var(g) / np.sqrt(np.var(g) + norm.epsilon) for g in groups) / 70
    assert float(norm.gamma[0]) == pytest.approx(1 - of_scale, rel=1e-4)
    assert ("takes each micro-batch of 32 alone" in capsys.readouterr().out) == bool(size)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ([3, 2, 4, 5], {"center": False}),
        ([3, 4, 5], {"scale": False}),
        ([3, 5], {}),
        ([3, 2, 5], {"axis": 1}),
    ],
)
def test_fused_batch_norm_has_the_outputs_gradients_and_averages_of_keras(shape, options):
    x = tf.constant(np.random.default_rng(0).normal(3, 2, shape), tf.float32)

    def figures():
        norm = layers.BatchNormalization(momentum=0.5, **options)
        norm.build(x.shape)

        def step(x):
            y = norm(x, training=True)
            return y, tf.gradients(y**3, [x, *(w.value for w in norm.trainable_weights)])

        graph = tf.function(step, autograph=False).get_concrete_function(x)
        is_fused = any(op.type == "FusedBatchNormV3" for op in graph.graph.get_operations())
        return is_fused, tf.nest.flatten([graph(x), norm.get_weights()])

    with fused_norm.fusing():
        is_fused, fused = figures()
    is_still_fused, stock = figures()
    assert (is_fused, is_still_fused) == ("axis" not in options, False)
    for actual, expected in zip(fused, stock, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_the_seed_of_keras_decides_the_shuffling_unless_one_is_given():
    def trained_on(keras_seed, **flags):
        keras.utils.set_random_seed(keras_seed)
        model = counter(16)
        api.fit(model, np.arange(16), np.zeros(16), 4, steps_per_epoch=1, verbose=0, **flags)
        return np.flatnonzero(model.get_weights()[0]).tolist()

    assert trained_on(1) == trained_on(1) != trained_on(2)
    assert trained_on(1, seed=5) == trained_on(2, seed=5)


def test_thirty_lengths_take_two_traces(two):
    traces = []

    class Counting(keras.Sequential):
        def train_step(self, data):
            traces.append(data[0].shape[1])
            return super().train_step(data)

    model = Counting([keras.Input([None], dtype="int64"), counter(2).layers[0]])
    model.compile(keras.optimizers.SGD(1.0), lambda _, values: ops.sum(values))
    batches = ((np.ones([4, length], int), np.zeros(4)) for length in range(1, 31))
    api.fit(model, batches, verbose=0, **two)
    assert set(traces) == {1, None} and len(traces) <= 3  # The first makes the optimizer's.
    assert model.get_weights()[0].ravel().tolist() == [0, -4 * sum(range(31))]


def test_a_layer_that_costs_much_on_whole_inputs_is_named_once(two, capsys):
    spectrum = layers.Lambda(lambda x: tf.abs(tf.signal.rfft(x)), (33,), name="spectrum")
    model = keras.Sequential([keras.Input([64]), spectrum, layers.Dense(1)])
    model.compile("sgd", "mse")
    api.fit(model, np.ones([40, 64]), np.ones(40), 16, epochs=2, verbose=0, **two)
    [share] = re.findall(r"about (\d+)% of the step .* in \S*spectrum\.", capsys.readouterr().err)
    assert 30 < int(share) < 100


def test_our_own_layers_work_as_in_a_task(two):
    norm = BatchNorm(momentum=0.5)
    table = layers.Embedding(4, 64, embeddings_initializer="zeros")
    ids, values = keras.Input([], dtype="int64"), keras.Input([1])
    model = keras.Model([ids, values], keyed.Dropout(0.5)(table(ids)) + 0 * norm(values))
    model.compile(keras.optimizers.SGD(1.0), lambda _, outputs: ops.sum(outputs))
    x = [np.arange(4), np.arange(4.0)[:, None]]
    api.fit(model, x, np.zeros(4), epochs=2, shuffle=False, verbose=0, **two)
    assert float(norm.moving_mean[0]) == pytest.approx(1.5)  # The first step replaces it.
    fallen = table.get_weights()[0]
    assert set(fallen.ravel()) == {0, -2, -4} and len(np.unique(fallen, axis=0)) == 4


@pytest.mark.parametrize(("making", "warnings"), [(1.05, []), (4, ["75%"])])
def test_a_slow_pipeline_is_named_once(making, warnings, monkeypatch):
    monkeypatch.setattr(
        feeding, "time", mock.Mock(perf_counter=itertools.count(0, making).__next__)
    )
    monkeypatch.setattr(input_watch, "log", mock.Mock())
    watch = feeding.Feeding()
    for _ in range(20):
        with watch.making_a_batch():
            pass
        watch.after_step(1)
    assert [call.args[0].split()[5] for call in input_watch.log.warning.mock_calls] == warnings


def test_a_folder_of_images_trains_and_stock_callbacks_write_their_files(two, tmp_path):
    for index in range(10):
        path = tmp_path / "images" / "ab"[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (255 * (index % 2), 0, 0)).save(path)
    data = keras.utils.image_dataset_from_directory("images", image_size=(4, 4), batch_size=4)
    hidden = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input([4, 4, 3]), *hidden])
    model.compile(keras.optimizers.Adam(0.3), "binary_crossentropy", metrics=["accuracy"])
    callbacks = [
        keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True),
        keras.callbacks.ModelCheckpoint("{epoch}.weights.h5", save_weights_only=True, save_freq=3),
        keras.callbacks.CSVLogger("log.csv"),
        keras.callbacks.TensorBoard("board", histogram_freq=1),
    ]
    history = api.fit(
        model, data, validation_data=data, epochs=3, callbacks=callbacks, **two
    ).history
    assert history["val_accuracy"][-1] == 1
    best = keras.models.load_model("best.keras")
    assert best.evaluate(data, verbose=0)[0] == pytest.approx(min(history["val_loss"]), rel=1e-4)
    best.load_weights("3.weights.h5")
    np.testing.assert_equal(best.get_weights(), model.get_weights())
    rows = list(csv.DictReader(Path("log.csv").read_text().splitlines()))
    assert [float(row["loss"]) for row in rows] == pytest.approx(history["loss"])
    assert len(list(Path("board/train").glob("events*"))) == 1


def test_a_callback_that_predicts_after_each_batch_sees_each_step(two):
    def predictions(fit):
        model, seen = line(), []
        model.predict(X, verbose=0)

        def note(batch, logs):
            seen.append(model.predict(X, verbose=0)[0, 0])
            model.stop_training = len(seen) == 5

        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=note)]
        fit(model, X, X, batch_size=1, epochs=9, shuffle=False, verbose=0, callbacks=callbacks)
        return [*seen, int(model.optimizer.iterations.numpy())]

    ours = predictions(lambda *given, **named: api.fit(*given, **named, **two))
    assert ours == pytest.approx(predictions(keras.Model.fit))


def test_mixed_float16_skips_an_overflow_and_lowers_its_scale(two):
    keras.config.set_dtype_policy("mixed_float16")
    model = line()
    api.fit(model, X, 2 * X, epochs=8, verbose=0, **two)
    reference = line()
    reference.fit(X, 2 * X, epochs=8, verbose=0)
    assert (
        model.optimizer.dynamic_scale.numpy() == reference.optimizer.dynamic_scale.numpy() < 2**15
    )
    assert model.get_weights()[0] == pytest.approx(reference.get_weights()[0], rel=1e-2)
    assert model.get_weights()[0].item() > 0.1


def test_terminate_on_nan_stops_with_the_last_good_weights(two):
    model, y = line(), np.float32([[1], [np.nan], [1]])
    arguments = dict(batch_size=1, epochs=2, shuffle=False, verbose=0, **two)
    history = api.fit(model, X, y, callbacks=[keras.callbacks.TerminateOnNaN()], **arguments)
    assert np.isnan(history.history["loss"]).tolist() == [True]
    assert model.get_weights()[0].item() == pytest.approx(0.02)
    model = line()
    with pytest.raises(RunError, match=r"At step 2, the loss .* is not finite"):
        api.fit(model, X, y, **arguments)
    assert model.get_weights()[0].item() == pytest.approx(0.02)


@pytest.mark.parametrize("flags", [{}, {"num_gpus": 2}])
def test_a_step_that_is_not_finite_changes_no_variable(flags, staying):
    def trained(x):
        keras.utils.set_random_seed(0)
        hidden = [layers.BatchNormalization(), layers.Dropout(0.1), layers.Dense(1)]
        model = keras.Sequential([keras.Input([1]), *hidden])
        model.compile("adam", "mse", metrics=["mae"])
        with contextlib.suppress(RunError):
            api.fit(model, x, x, batch_size=3, shuffle=False, verbose=0, **flags)
        variables = [*model.variables, *model.metrics_variables, *model.optimizer.variables]
        return [variable.numpy() for variable in variables]

    np.testing.assert_equal(trained(np.concatenate([X, X * np.nan, X])), trained(X))


def resumable(stop_at=None):
    keras.utils.set_random_seed(1)
    hidden = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input([3]), *hidden, layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"])
    x = np.random.default_rng(0).normal(size=[22, 3]).astype(np.float32)
    data = tf.data.Dataset.from_tensor_slices((x, x[:, :1])).shuffle(22, seed=5).batch(6)
    steps = itertools.count(1)

    def interrupt(batch, logs):
        if next(steps) == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=interrupt),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate),
        keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
        keras.callbacks.CSVLogger("log.csv"),
    ]
    arguments = {
        "epochs": 9,
        "verbose": 0,
        "callbacks": callbacks,
        "validation_data": (x, -x[:, :1]),
    }
    return model, data, arguments | {"deterministic": True, "micro_batch_size": 2}


def test_a_resume_goes_on_at_the_same_element_with_the_callbacks_as_they_were(two):
    def fit(stop_at=None, **more):
        model, data, arguments = resumable(stop_at)
        history = api.fit(model, data, **arguments, **two, **more)
        return history.history, history.epoch, model.get_weights(), Path("log.csv").read_text()

    whole = fit()
    assert 3 < len(whole[1]) < 9
    with pytest.raises(Stopped, match=r"saved at step 10\. To go on, call this again"):
        fit(stop_at=10, model_dir="run")
    for _ in range(2):  # The second time, the run is finished.
        np.testing.assert_equal(fit(model_dir="run"), whole)
    with pytest.raises(UserError, match="The checkpoint is of another model"):
        api.fit(line(), X, X, model_dir="run", deterministic=True, **two)


def test_a_pipeline_that_fails_saves_and_goes_on_after_the_same_examples(two):
    def batches(order, fails=False):
        yield from ((np.array([i]), np.zeros(1)) for i in order)
        if fails:
            raise KeyError("a bad file")

    model = counter(4)
    arguments = dict(verbose=0, model_dir="run", deterministic=True, **two)
    with pytest.raises(KeyError, match="a bad file"):
        api.fit(model, batches([0, 1, 2], fails=True), **arguments)
    assert model.get_weights()[0].ravel().tolist() == [-1, -1, -1, 0]
    model = counter(4)
    api.fit(model, batches([2, 1, 0, 3]), **arguments)
    assert model.get_weights()[0].ravel().tolist() == [-1, -1, -1, -1]
