"""By default each call starts its own workers and ends them. No test here may use `staying`."""

import keras
import numpy as np
import psutil
import pytest

from official import api
from tests.fitting.test_cases import X, line

pytestmark = pytest.mark.slow


def test_a_failure_its_resume_and_a_further_call_each_leave_no_worker():
    options = {"x": X, "y": 2 * X, "batch_size": 2, "shuffle": False, "verbose": 0}
    others, workers = set(psutil.Process().children(recursive=True)), []

    def living():
        return set(psutil.Process().children(recursive=True)) - others

    def fit(model, *callbacks, **more):
        note = keras.callbacks.LambdaCallback(on_train_end=lambda _: workers.append(living()))
        api.fit(model, **options, callbacks=[note, *callbacks], num_workers=2, **more)

    failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(line("adam"), failing, epochs=2, model_dir="run")
    assert not living()

    model, steps = line("adam"), []
    counting = keras.callbacks.LambdaCallback(on_train_batch_end=lambda n, logs: steps.append(n))
    fit(model, counting, epochs=2, model_dir="run")
    assert steps == [0, 1]  # The first epoch is not trained again.
    assert not living()

    fit(model)
    assert not living()
    assert [len(each) >= 2 for each in workers] == [True, True]

    reference = line("adam")
    reference.fit(**options, epochs=3)
    for ours, theirs in zip(model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)
