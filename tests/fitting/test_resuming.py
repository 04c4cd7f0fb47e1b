"""`api.fit` resumes the same job, with each example once an epoch, and refuses any other."""

import argparse
import functools
import json
import logging
import os
import signal
from pathlib import Path

import absl.flags
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from official import api
from official.errors import Stopped, UserError
from official.keras_fit import code_digest
from official.run.checkpoints import Checkpoints
from tests.fitting.test_cases import counter
from tests.support import snapshot

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("staying")]
X = np.float32(np.sin(np.arange(4000).reshape(2000, 2)))
Y = np.float32(X[:, :1] > 0)
CORRECTED = np.where(np.arange(2000)[:, None] >= 1990, 1 - Y, Y)
schedules = keras.optimizers.schedules


def fit(x=X, y=Y, *, activation="relu", dropout=0.1, loss="binary_crossentropy", **more):
    """Each call has other first weights, seeds and layer names, as a script without a seed has."""
    hidden = [layers.Dense(4, activation), layers.Dropout(dropout), layers.GaussianNoise(0.1)]
    model = keras.Sequential([keras.Input([2]), *hidden, layers.Dense(1, "sigmoid")])
    optimizer = more.pop("optimizer", None) or keras.optimizers.SGD(schedules.CosineDecay(0.1, 8))
    model.compile(optimizer, loss, metrics=[more.pop("metric", "mae")])
    data = (x,) if isinstance(x, tf.data.Dataset) else (x, y)
    batch_size = None if isinstance(x, tf.data.Dataset) else 500
    options = {"batch_size": batch_size, "validation_data": (X[:9], Y[:9]), "verbose": 0} | more
    return api.fit(model, *data, model_dir="run", **options).history


def shuffled(y=Y, rows=2000):
    tf.random.set_seed(None)
    return tf.data.Dataset.from_tensor_slices((X[:rows], y[:rows])).shuffle(2000).batch(500)


def weighted(weights):
    return lambda y, outputs: keras.ops.square(y - outputs) * tf.constant(weights)


def test_a_finished_folder_gives_its_weights_only_to_the_same_job():
    history = fit()
    before = snapshot("run")
    for change, cause in [
        ({"y": CORRECTED}, "other arrays"),
        ({"sample_weight": np.ones(2000)}, "other arrays"),
        ({"validation_data": (X[:9], 1 - Y[:9])}, "other arrays to validate on"),
        ({"class_weight": {0: 1, 1: 2}}, "class_weight None, and not {0: 1.0, 1: 2.0}"),
        ({"batch_size": 400}, "batch_size 500, and not 400"),
        ({"loss": "mse"}, "another loss"),
        ({"activation": "sigmoid"}, "a model that computes something else"),
        ({"dropout": 0.2}, "a model that computes something else"),
        ({"metric": "mse"}, "other metrics"),
        ({"optimizer": keras.optimizers.SGD(schedules.CosineDecay(0.1, 9))}, "another schedule"),
        ({"callbacks": [keras.callbacks.LearningRateScheduler(lambda epoch: 1.0)]}, "schedule"),
        (
            {"optimizer": keras.optimizers.SGD(schedules.CosineDecay(0.1, 8), clipnorm=1)},
            "had the clipnorm None, and not 1",
        ),
    ]:
        with pytest.raises(UserError) as refusal:
            fit(**change)
        assert cause in str(refusal.value), change
    assert snapshot("run") == before
    assert fit() == history
    assert len(fit(y=CORRECTED, epochs=2, assume_same=["data"])["loss"]) == 2
    with pytest.raises(UserError, match="another loss"):
        fit(y=CORRECTED, loss="mse", assume_same=["data"])


def test_the_numbers_in_a_loss_and_in_a_schedulers_code_count():
    def fit_with(weights, rate):
        scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: rate / (epoch + 1))
        return fit(loss=weighted(weights), optimizer="sgd", callbacks=[scheduler])

    history = fit_with([2.0], 0.1)
    assert fit_with([2.0], 0.1) == history
    with pytest.raises(UserError, match="another loss"):
        fit_with([2.1], 0.1)
    with pytest.raises(UserError, match="another schedule"):
        fit_with([2.0], 0.2)


def test_symmetric_arrays_frozen_layers_and_constraints_count():
    def fit_with(alpha=(0.25, 0.5, 0.25), frozen=0, constraint=None):
        hidden = [layers.Dense(2), layers.Dense(2), layers.Dense(3, kernel_constraint=constraint)]
        hidden[frozen].trainable = False
        model = keras.Sequential([keras.Input([2]), *hidden])
        model.compile("sgd", weighted(alpha))
        api.fit(model, X[:8], np.ones([8, 3]), verbose=0, model_dir="run")

    fit_with()
    fit_with()
    for change in ({"alpha": (0.45, 0.1, 0.45)}, {"frozen": 1}, {"constraint": "non_neg"}):
        with pytest.raises(UserError, match="holds a run"):
            fit_with(**change)


def reading(source, **objects):
    return eval(f"lambda epoch: {source}", objects)


class Decay:
    def __init__(self, rate):
        self._rate = rate

    def at(self, epoch):
        return self._rate**epoch


def absl_flags(decay):
    values = absl.flags.FlagValues()
    absl.flags.DEFINE_float("decay", decay, "", flag_values=values)
    values.mark_as_parsed()
    return values


def decayed(args, epoch):
    return args.decay**epoch


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: lambda epoch, table={0: rate}: table[epoch],
        lambda rate: lambda epoch, *, steps=((3, rate),): steps[0][1],
        lambda rate: lambda epoch, rates=np.full(3, rate): rates[epoch],  # noqa: B008
        lambda rate: (lambda helper: lambda epoch: helper())(lambda: rate),
        lambda rate: eval(f"lambda epoch: [{rate} for _ in range(3)][epoch]"),
        lambda rate: reading("[rate for _ in range(3)][epoch]", rate=rate),
        lambda rate: reading("rate", rate=tf.constant(rate)),
        lambda rate: reading("args.decay**epoch", args=argparse.Namespace(decay=rate)),
        lambda rate: reading("args.kind == 'cosine'", args=argparse.Namespace(kind=str(rate))),
        lambda rate: reading("Config.rate", Config=type("Config", (), {"rate": rate})),
        lambda rate: reading("float(cosine(epoch))", cosine=schedules.CosineDecay(rate, 8)),
        lambda rate: reading("decay.at(epoch)", decay=Decay(rate)),
        lambda rate: reading("f(args, epoch)", f=decayed, args=argparse.Namespace(decay=rate)),
        lambda rate: functools.partial(decayed, argparse.Namespace(decay=rate)),
        lambda rate: reading("model.rate", model=layers.Dropout(rate)),
        lambda rate: reading("FLAGS.decay", FLAGS=absl_flags(rate)),
        lambda rate: functools.cache(lambda epoch: rate),
    ],
)
def test_a_schedulers_numbers_are_found_wherever_it_keeps_them(make):
    describe = code_digest.describe
    assert describe(make(0.1)) == describe(make(0.1)) != describe(make(0.2))


def test_what_a_scheduler_does_not_read_and_what_training_changes_may_differ(monkeypatch):
    model, args, log = counter(2), argparse.Namespace(lr=0.1, epochs=1), logging.getLogger("rates")
    source = "log.info((model.history.history, os.environ['HOME'])) or args.lr"
    schedule = reading(source, model=model, args=args, log=log, os=os)
    before = code_digest.describe(schedule)
    api.fit(model, np.arange(2), np.zeros(2), verbose=0)
    args.epochs, log.level = 2, logging.ERROR
    monkeypatch.setenv("RESTARTS", "1")
    assert code_digest.describe(schedule) == before


def test_a_callbacks_arrays_are_restored_only_if_training_has_changed_them():
    class Counting(keras.callbacks.Callback):
        def __init__(self, value):
            self.floor, self.labels, self.seen = (
                np.float32(value),
                np.full(9999, value),
                np.zeros(1),
            )

        def on_epoch_end(self, epoch, logs):
            self.seen += 1

    fit(callbacks=[Counting(1)])
    assert Checkpoints(Path("run")).path(4).stat().st_size < 9999
    fit(callbacks=[later := Counting(2)], epochs=2)
    assert (later.floor, set(later.labels), later.seen.tolist()) == (2, {2}, [2])


@pytest.mark.parametrize(
    ("dtype", "nested", "expected"), [("float64", False, "fp32"), ("mixed_bfloat16", True, "fp16")]
)
def test_the_audit_says_whether_any_layer_has_16_bits(dtype, nested, expected):
    dense = layers.Dense(1, dtype=dtype)
    model = keras.Sequential([keras.Input([2]), keras.Sequential([dense]) if nested else dense])
    model.compile("sgd", "mse")
    api.fit(model, X[:8], Y[:8], verbose=0, model_dir="run", audit=True)
    assert json.loads(Path("run/audit.jsonl").read_text().splitlines()[0])["dtype"] == expected


def test_text_in_the_model_and_the_groups_of_batch_norm_count():
    def fit_with(word="cat", **flags):
        flag = layers.Lambda(lambda x: tf.cast(tf.strings.as_string(x) == word, "float32"))
        model = keras.Sequential([keras.Input([2]), flag, layers.BatchNormalization()])
        model.compile("sgd", "mse")
        api.fit(model, X[:8], X[:8], verbose=0, model_dir="run", **flags)

    fit_with()
    fit_with()
    for change in ({"word": "dog"}, {"micro_batch_size": 2}):
        with pytest.raises(UserError, match="holds a run"):
            fit_with(**change)


def test_a_dataset_is_known_by_its_rows_in_any_order():
    history = fit(shuffled(), validation_data=shuffled(rows=9), epochs=2)
    for other in (shuffled(1 - Y), shuffled(CORRECTED), shuffled(rows=1999)):
        with pytest.raises(UserError, match=r'another dataset .*assume_same=\["data"\]'):
            fit(other, validation_data=shuffled(rows=9), epochs=2)
    with pytest.raises(UserError, match="another dataset to validate on"):
        fit(shuffled(), validation_data=shuffled(1 - Y, rows=9), epochs=2)
    with pytest.raises(UserError, match="other arrays"):
        fit(epochs=2)
    assert fit(shuffled(), validation_data=shuffled(rows=9), epochs=2) == history


def test_a_dataset_that_is_augmented_without_a_seed_resumes_when_asked_to():
    def augmented():
        return shuffled().map(lambda x, y: (x + tf.random.normal(tf.shape(x)), y))

    fit(augmented(), epochs=3, max_train_steps=6)
    with pytest.raises(UserError, match="augmented or sampled at random"):
        fit(augmented(), epochs=3)
    assert len(fit(augmented(), epochs=3, assume_same="data")["loss"]) == 3


def ids(count=101, start=0):
    tf.random.set_seed(None)
    return tf.data.Dataset.range(start, count).shuffle(101).map(lambda i: (i, 0.0))


def count_uses(data, stop_at=None, model=None, **options):
    """Returns how often each id has been trained on."""
    model = model or counter(101)

    def interrupt(batch, logs):
        if int(model.optimizer.iterations) == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    stopper = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
    saving = {"model_dir": "run", "checkpoint_every_steps": 1, "keep_checkpoints": 1}
    api.fit(model, data, epochs=3, verbose=0, callbacks=[stopper], **saving, **options)
    return (-model.get_weights()[0].ravel()).tolist()


@pytest.mark.parametrize("steps_per_epoch", [None, 11])
def test_an_unseeded_shuffle_gives_each_example_once_an_epoch_across_stops(steps_per_epoch):
    def data():
        return ids().batch(10).repeat(None if steps_per_epoch else 1)

    model = counter(101)  # The first call to resume it has the weights of the stopped one.
    for stop_at in (5, 16, 22, 30):
        with pytest.raises(Stopped):
            count_uses(data(), stop_at, model, steps_per_epoch=steps_per_epoch)
        model = model if stop_at == 5 else counter(101)
    assert count_uses(data(), steps_per_epoch=steps_per_epoch) == [3] * 101
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [
        Checkpoints(Path("run")).path(33).name
    ]


def test_other_data_does_not_take_the_place_of_a_first_epoch_under_way():
    with pytest.raises(Stopped):
        count_uses(ids(50).batch(10), stop_at=3)
    before = snapshot("run")
    with pytest.raises(UserError, match="another dataset"):
        count_uses(ids(100, start=50).batch(10))
    assert snapshot("run") == before


def test_a_generator_that_cannot_give_the_epoch_again_is_refused():
    def generator(order):
        return ((np.array([index]), np.zeros(1)) for index in order)

    count_uses(generator(range(8)), max_train_steps=4)
    with pytest.raises(UserError, match="cannot give the epoch again"):
        count_uses(generator(range(8)[::-1]))


def test_a_fit_that_has_trained_nothing_leaves_its_folder_to_any_other():
    failing = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(shuffled(), callbacks=[failing])
    assert len(fit(loss="mse")["loss"]) == 1


def test_a_score_that_early_stopping_has_chosen_is_marked(capsys):
    fit(epochs=2, callbacks=[keras.callbacks.EarlyStopping(restore_best_weights=True)], verbose=2)
    assert '"chosen_on_eval": true' in Path("run/results.json").read_text()
    assert "the checkpoint was chosen on these examples" in capsys.readouterr().out
