"""--ema_decay. The toy's weight falls by 1 a step, so its average follows from arithmetic."""

import dataclasses
from pathlib import Path

import keras
import pytest

from official.layers.batch_norm import BatchNorm
from official.training.optional_flags import AveragingFlags, BatchNormFlags
from tests.support import run
from tests.support.toy import Scalar, ToySettings, slope, source, toy

STEPS = 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(ToySettings, AveragingFlags, BatchNormFlags):
    train_epochs: int = STEPS
    epochs_between_evals: int = 7
    bn_group_size: int = 1


def falling():
    return Flags, toy(slope, source(x=[1, 1]), source(x=[1]))[1]


def average(decay, start=0):
    value = -start
    for step in range(start + 1, STEPS + 1):
        value += (-step - value) * max(1 - decay, 10 / (9 + step))
    return pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_average_is_evaluated_and_exported_and_training_goes_on_without_it(replicas):
    trained = run(falling(), "--ema_decay 0.6 --model_dir run -ng", replicas)
    assert trained["eval"]["loss"] == average(0.6)

    evaluated = run(falling(), "--mode eval --model_dir run")
    assert (evaluated["eval"], evaluated["weights_sha256"]) == (
        trained["eval"],
        trained["weights_sha256"],
    )
    exported = Scalar()
    exported.load_weights("run/model.weights.h5")
    assert exported.w.numpy() == average(0.6)
    assert run(falling(), "--mode eval --model_dir run --ema_decay 0")["eval"]["loss"] == -STEPS


def test_a_resume_keeps_the_average():
    run(falling(), "--ema_decay 0.9 --model_dir run --max_train_steps 28")
    assert run(falling(), "--model_dir run")["eval"]["loss"] == average(0.9)


def test_an_average_that_is_turned_on_later_starts_at_the_weights(capsys):
    run(falling(), "--model_dir run --max_train_steps 28")
    assert run(falling(), "--model_dir run --ema_decay 0.9")["eval"]["loss"] == average(0.9, 28)
    assert "--ema_decay has changed, so the best" in capsys.readouterr().out


def test_before_any_step_the_average_is_the_first_weights():
    _, task = toy(slope, source(x=[1]), source(x=[1]), model=lambda: Scalar(start=3))
    assert run((Flags, task), "--ema_decay 0.9 --max_train_steps 0")["eval"]["loss"] == 3


def test_statistics_are_averaged_with_the_weights_of_the_same_step():
    def model():
        return keras.Sequential([keras.Input([1]), BatchNorm(momentum=0.5)])

    def forward(model, batch):
        [norm] = model.layers  # The mean of what it sees is 8, and then 16.
        return 0 * model(batch["x"] + norm.moving_mean, training=True)

    _, task = toy(forward, source(x=[[8], [8]]), model=model)
    run((Flags, task), "--ema_decay 0.9 -te 2 -bs 2 --bn_group_size 2 --micro_batch_size 2")
    [norm] = task.last.model.layers
    assert norm.moving_mean.numpy() == pytest.approx(second := 8 + 8 * 10 / 11)
    run_folder = next(Path("runs").iterdir())
    task.last.model.load_weights(run_folder / "model.weights.h5")
    assert norm.moving_mean.numpy() == pytest.approx(8 + (second - 8) * 10 / 11)
