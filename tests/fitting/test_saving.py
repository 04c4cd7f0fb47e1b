"""Whatever ends a fit, it resumes from what it had trained."""

import os
import signal
from pathlib import Path

import keras
import numpy as np
import pytest

from official import api
from official.engine.saving import Saver
from official.errors import RunError, Stopped, UserError
from official.run.checkpoints import Checkpoints
from tests.fitting import script
from tests.fitting.test_cases import line

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("staying")]
RUN = Checkpoints(Path("run"))
X = np.float32(np.arange(6)[:, None] / 6)


def fit(y=X, **options):
    model = line("adam", metrics=["mae"])
    options = {"epochs": 2, "batch_size": 1, "shuffle": False, "verbose": 0, **options}
    history = api.fit(model, X, y, validation_data=(X, X), deterministic=True, **options)
    return [weight.tolist() for weight in model.get_weights()], history.history


@pytest.mark.parametrize("moment", ["on_test_end", "on_epoch_end"])
def test_an_error_after_an_epoch_does_not_cost_it(moment):
    failing = keras.callbacks.Callback()
    setattr(failing, moment, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(model_dir="run", callbacks=[failing])
    assert RUN.steps() == [6]
    assert fit(model_dir="run") == fit()


def test_the_steps_before_a_loss_that_is_not_finite_are_saved_and_prune_nothing():
    with pytest.raises(RunError, match="At step 4"):
        spoilt = np.where(X[3] == X, np.nan, X)
        fit(spoilt, model_dir="run", checkpoint_every_steps=2, keep_checkpoints=1)
    assert RUN.steps() == [2, 3]
    assert fit(model_dir="run", assume_same=["data"]) == fit()


def test_saves_by_the_clock_resume_to_the_same_bits(monkeypatch):
    start = Saver.start

    def save_at_once(saver, *arguments, **options):
        """The clock starts no save while another is being written."""
        start(saver, *arguments, **options)
        saver.finish()

    monkeypatch.setattr(Saver, "start", save_at_once)
    whole = fit(model_dir="run", checkpoint_every_seconds=1e-9, keep_checkpoints=12)
    assert RUN.steps() == list(range(1, 13))
    for step in range(9, 13):
        RUN.path(step).unlink()
    assert fit(model_dir="run") == whole


def test_a_save_that_fails_in_the_background_ends_the_call():
    block = keras.callbacks.LambdaCallback(on_train_begin=lambda _: RUN.folder.touch())
    with pytest.raises(UserError, match="Could not write run/checkpoints/step-00000002"):
        fit(model_dir="run", checkpoint_every_steps=2, callbacks=[block])


def test_a_hang_up_saves_and_the_workers_leave_quietly(capfd):
    hang_up = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: os.kill(os.getpid(), signal.SIGHUP)
    )
    with pytest.raises(Stopped, match="saved at step"):
        fit(model_dir="run", callbacks=[hang_up], num_gpus=2)  # New workers, whose output shows.
    assert "Traceback" not in capfd.readouterr().err
    assert fit(model_dir="run") == fit()


def test_a_gan_a_text_model_and_an_application_resume_to_the_bits_of_another_layout():
    def trained(make, **options):
        keras.utils.set_random_seed(0)
        model, x, y = make()
        options |= {"batch_size": 11, "epochs": 2, "verbose": 0, "deterministic": True}
        history = api.fit(model, x, y, **options).history
        return history, [weight.tobytes() for weight in model.get_weights()]

    makers = script.gan, script.text, script.efficient_net
    wholes = [trained(make) for make in makers]
    for make in makers:
        trained(make, model_dir=make.__name__, max_train_steps=1)
    assert [trained(make, model_dir=make.__name__, num_workers=3) for make in makers] == wholes
