"""TensorBoard, and the trackers with stores on this machine."""

import json
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from official.errors import UserError
from official.outputs import trackers
from tests.support import records, run
from tests.support.toy import regression, source, toy

TOY = toy(
    regression, source(x=np.arange(8)), source(x=[1, 2]), metrics=lambda _, b: {"f@1": b["x"][0]}
)
FLAGS = "--model_dir run -te 2 --log_every_steps 1"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    variables = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")},
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def train_and_resume(*flags):
    run(TOY, FLAGS, *flags, "-lr 0.5 --max_train_steps 2")
    run(TOY, FLAGS, *flags, "-lr 0.25")
    return [(record["step"], record["loss"]) for record in records("run", "train")]


def test_tensorboard_has_the_hyperparameters_and_both_splits_under_one_name():
    train_and_resume()
    for split in ("train", "eval"):
        points = EventAccumulator(f"run/tensorboard/{split}").Reload().Scalars("loss")
        expected = {record["step"]: record["loss"] for record in records("run", split)}
        assert {point.step: point.value for point in points} == pytest.approx(expected)
    content = EventAccumulator("run/tensorboard").Reload().PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    assert start.hparams["batch_size"].number_value == 4
    assert start.hparams["optimizer"].string_value == "sgd"


@pytest.mark.slow
def test_mlflow_gets_one_run_across_a_resume():
    import mlflow

    losses = train_and_resume("--tracker mlflow")
    client = mlflow.MlflowClient()
    [tracked] = client.search_runs([client.get_experiment_by_name("toy").experiment_id])
    history = client.get_metric_history(tracked.info.run_id, "train/loss")
    assert sorted((point.step, point.value) for point in history) == losses
    assert tracked.data.metrics["eval/f_1"] == 1.5
    assert (tracked.data.params["learning_rate"], tracked.data.tags["learning_rate"]) == (
        "0.5",
        "0.25",
    )
    assert tracked.info.status == "FINISHED"


def wandb_records(path):
    """The file has a header of 7 bytes, and then blocks of 32 KiB with LevelDB's records."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, start, pieces = path.read_bytes(), 7, b""
    while start + 7 <= len(content):
        length, kind = int.from_bytes(content[start + 4 : start + 6], "little"), content[start + 6]
        pieces += content[start + 7 : start + 7 + length]
        start += 7 + length
        start += -start % 2**15 if -start % 2**15 < 7 else 0
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pieces)
            pieces = b""


@pytest.mark.slow
def test_wandb_gets_one_run_across_a_resume():
    import wandb

    try:
        losses = train_and_resume("--tracker wandb")
    finally:
        wandb.teardown()
    stores = sorted(Path("wandb").glob("offline-run-*/*.wandb"))
    assert len({store.name for store in stores}) == 1
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for store in stores
        for record in wandb_records(store)
    ]
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == losses
    assert b"learning_rate" in stores[0].read_bytes()


@pytest.mark.slow
def test_a_tracker_that_cannot_start_is_named(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://here")
    with pytest.raises(UserError, match="--tracker mlflow cannot start: "):
        run(TOY, FLAGS, "--tracker mlflow")


def test_a_tracker_that_fails_later_costs_one_warning(monkeypatch, capsys):
    class Failing(trackers.Tracker):
        name = "mlflow"

        def _start(self, settings, run_id):
            return "id"

        def _record(self, *_):
            raise ConnectionError("gone")

        _finish = _record

    monkeypatch.setitem(trackers.TRACKERS, "mlflow", Failing)
    assert run(TOY, FLAGS, "--tracker mlflow")["step"] == 4
    assert capsys.readouterr().err == "Warning: mlflow failed, so it may lack records: gone.\n"
