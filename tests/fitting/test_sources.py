"""A source of single examples trains as its arrays would, and each worker reads its own rows."""

import collections
import os
import random
import threading
from pathlib import Path

import keras
import numpy as np
import pytest

from official import api
from official.errors import UserError
from official.keras_fit.connection import Connection
from official.keras_fit.sources import Source, Span

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("staying")]
X = np.float32(np.sin(np.arange(63).reshape(21, 3)))
Y = np.arange(21) % 2
SAME_BITS = {"deterministic": True, "micro_batch_size": 2, "batch_size": 4, "verbose": 0}
WORKERS = {"num_workers": 2}


class Examples:
    """With a `log`, each process notes there which rows it has read."""

    def __init__(self, make=lambda row: (X[row], Y[row]), log=None):
        self.make, self.log = make, log

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        if self.log:
            with Path(self.log, str(os.getpid())).open("a") as file:
                file.write(f"{row}\n")
        return self.make(row)


def with_noise(row):
    return X[row] + np.random.normal(size=3) * random.random(), Y[row]


def fit(*data, epochs=2, **flags):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = api.fit(model, *data, epochs=epochs, **SAME_BITS | flags)
    return history.history, [weight.tolist() for weight in model.get_weights()]


def test_it_gives_the_bits_of_its_arrays():
    """The last batch has one row, so one worker has none."""
    options = {"class_weight": {0: 1, 1: 3}, **WORKERS}
    expected = fit(X, Y, validation_data=(X, Y), **options)
    assert fit(Examples(), validation_data=Examples(), **options) == expected
    rows = Examples(lambda row: {"features": X[row].tolist(), "label": int(Y[row])})
    assert fit(rows, "label", validation_data=rows, read_threads=3, **options) == expected


def test_each_worker_reads_its_own_rows_and_gets_no_data(tmp_path, monkeypatch):
    verbs, send = collections.defaultdict(set), Connection.send

    def noting(connection, **message):
        verbs[message.get("verb")] |= message.keys()
        send(connection, **message)

    monkeypatch.setattr(Connection, "send", noting)
    (tmp_path / "log").mkdir()
    fit(Examples(log=tmp_path / "log"), epochs=1, shuffle=False, model_dir="run", **WORKERS)
    read = {int(log.name): set(map(int, log.read_text().split())) for log in Path("log").iterdir()}
    assert max(read.pop(os.getpid())) < 8  # The script only tries a few.
    # Each looks at the first example for its shapes. One without rows stands in with the last.
    own = [{row for row in range(21) if row % 4 // 2 == worker} | {0, 20} for worker in range(2)]
    assert sorted(read.values(), key=sorted) == own
    assert verbs["batch"] == {"verb", "key", "span"}


def test_a_resume_is_exact_and_knows_its_source():
    whole = fit(Examples(with_noise), epochs=3, **WORKERS)
    for steps in (2, 8):  # In the first epoch, and in the second.
        fit(Examples(with_noise), epochs=3, max_train_steps=steps, model_dir="run", **WORKERS)
        with pytest.raises(UserError, match=r"a run on another (source|dataset)"):
            fit(Examples(), epochs=3, model_dir="run", **WORKERS)
    assert fit(Examples(with_noise), epochs=3, model_dir="run", **WORKERS) == whole


def test_what_is_refused():
    generator, lock = np.random.default_rng(0), threading.Lock()
    for source, cause in [
        (Examples(lambda row: (X[row] + generator.random(), 0)), "a random generator of its own"),
        (Examples(lambda row: (X[row], int(lock.locked()))), "cannot be sent to a worker"),
        (Examples(lambda row: (X[row][: 3 - (row == 17)], 0)), "one shape"),
        (Examples(lambda row: (X[row], 300 if row else np.int8(1))), "int8 in the first"),
        (Examples(lambda row: (X[row], 1 // (row != 17))), "Example 17 .*ZeroDivisionError"),
    ]:
        with pytest.raises(UserError, match=cause):
            fit(source, **WORKERS)


def test_a_source_may_open_its_file_late_but_may_not_change():
    class Lazy(Examples):
        handle, scale = None, 1

        def __getitem__(self, row):
            self.handle = self.handle or threading.Lock()  # No more than a file can it be pickled.
            return X[row] * self.scale, Y[row], 0.5 if row else 1

    def after_each_epoch(act):
        return [keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: act())]

    weights = np.where(np.arange(21), 0.5, 1)
    read, changed = Lazy(), Lazy()
    with_reading = fit(read, callbacks=after_each_epoch(lambda: read[0]), **WORKERS)
    assert with_reading == fit(X, Y, sample_weight=weights, **WORKERS)
    with pytest.raises(UserError, match="The source has changed"):
        fit(changed, callbacks=after_each_epoch(lambda: setattr(changed, "scale", 9)), **WORKERS)


def test_bytes_keep_their_zeros():
    rows = Source([b"ab\0\0", b"c"]).read(Span(0, 0, False, 0, 2))
    assert rows.tolist() == [b"ab\0\0", b"c"]


def test_random_draws_depend_on_no_layout():
    assert fit(Examples(with_noise), **WORKERS) == fit(Examples(with_noise))
    assert fit(Examples(with_noise)) != fit(Examples())


def test_evaluating_and_predicting_in_this_process():
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    inputs = Examples(lambda row: X[row])
    np.testing.assert_allclose(api.predict(model, inputs, verbose=0), model(X), atol=1e-6)
    loss = api.evaluate(model, Examples(), verbose=0)
    assert loss == pytest.approx(np.mean((model(X)[:, 0] - Y) ** 2), rel=1e-5)
