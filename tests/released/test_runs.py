"""The runs that each release stored work with today's code. `store.py` says what they are."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from official.run import manifest
from official.run.checkpoints import Checkpoints, decode, with_averages
from official.settings import flags
from official.training.task import Data
from tests.datasets.writers import noise, save
from tests.released.store import examples_in
from tests.support import classes_of, records, run
from tests.support.release import every_release, since_0_3, since_0_4

HERE = Path(__file__).parent
MODELS = ["mnist", "resnet", "unet", "detr"]


@pytest.fixture(params=MODELS)
def model(request, version):
    """The model's name. Its stored run is now in `run`, and its data in `data`."""
    shutil.copytree(HERE / version / request.param, ".", dirs_exist_ok=True)
    return request.param


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_evaluates_alike(results, expected):
    """Another processor may round otherwise."""
    scalars = {name: value for name, value in expected["eval"].items() if isinstance(value, float)}
    if "top5_accuracy" not in results["eval"]:  # It is left out where it can only be 1.
        assert scalars.pop("top5_accuracy", 1) == 1
    assert results["step"] == expected["step"]
    assert results["eval"]["examples"] == expected["eval"]["examples"]
    assert {name: results["eval"][name] for name in scalars} == pytest.approx(scalars, rel=1e-3)


def numbers_in(content):
    if isinstance(content, dict | list):
        parts = content.values() if isinstance(content, dict) else content
        return [number for part in parts for number in numbers_in(part)]
    return [content] if isinstance(content, int | float) else []


def types_and_ranks(tensors):
    return {name: (each["dtype"], len(each["shape"])) for name, each in tensors.items()}


def columns_of_scores():
    """There are none before 0.4.0."""
    path = Path("run/scores_by_example.csv")
    return set(path.read_text().splitlines()[0].split(",")) if path.exists() else set()


def stored_settings():
    """Without the one flag that the changelog has dropped."""
    settings = read_json("run/config.json")["settings"]
    return {name: value for name, value in settings.items() if name != "always_top5"}


@every_release
@pytest.mark.slow
def test_a_stored_run_evaluates_alike(model):
    stored, columns = read_json("run/results.json"), columns_of_scores()
    results = run(model, "--mode eval --model_dir run --data_dir data")
    assert columns_of_scores() >= columns
    assert results["weights_sha256"] == stored["weights_sha256"]
    assert results.keys() >= stored.keys() - {"format_version"}
    assert_evaluates_alike(results, stored)


@every_release
@pytest.mark.slow
def test_a_stored_run_resumes_on_the_examples_that_its_release_would_give_it(
    model, version, monkeypatch
):
    if model == "resnet" and version in ("0.2.0", "0.3.0"):
        # Their batch norm had no warm-up. All else must be as it was.
        monkeypatch.setattr("official.engine.sums.moving_averages._WARM_UP", 1e-3)
    earlier = records("run", "eval")
    results = run(model, "--model_dir run --data_dir data --audit")
    assert examples_in(model, "run") == read_json("examples.json")
    assert_evaluates_alike(results, read_json("resumed.json"))
    assert records("run", "eval")[: len(earlier)] == earlier


@since_0_4
@pytest.mark.slow
def test_a_stored_run_on_a_table_resumes_with_its_patients_and_without_the_copy(version):
    shutil.copytree(HERE / version / "resnet_table", ".", dirs_exist_ok=True)
    stored = manifest.read(Path("run"))
    assert list(stored.of("overlap").names) == ["0.png"]
    results = run("resnet", "--model_dir run --data_dir data --audit")
    assert examples_in("resnet_table", "run") == read_json("examples.json")
    assert_evaluates_alike(results, read_json("resumed.json"))


@since_0_3
@pytest.mark.slow
def test_a_stored_run_predicts_exports_and_inspects_alike(model, version):
    stored = read_json("run/predictions.json")
    predictions = run(model, "--mode predict --model_dir run --inputs input.png")["predictions"]
    assert [entry.keys() for entry in predictions] == [entry.keys() for entry in stored]
    assert numbers_in(predictions) == pytest.approx(numbers_in(stored), rel=1e-3, abs=1e-4)

    run(model, "--mode export --model_dir run --export_format onnx --export_dir shipped")
    exported, stored = read_json("shipped/model.onnx.json"), read_json("model.onnx.json")
    for field in ("weights_sha256", "class_names"):
        assert exported[field] == stored[field]
    if version != "0.3.0":
        assert exported["preprocessing"] == stored["preprocessing"]
    for field in ("inputs", "outputs"):  # Up to 0.3.0, their sizes were fixed.
        assert types_and_ranks(exported[field]) == types_and_ranks(stored[field])

    stored = read_json("run/inspection.json")
    inspected = run(model, "--mode inspect --model_dir run --data_dir data")
    assert inspected.keys() >= stored.keys()
    assert inspected["splits"]["train"]["per_class"] == stored["splits"]["train"]["per_class"]


@pytest.mark.parametrize("version", ["0.2.0"])
@pytest.mark.slow
def test_a_run_of_the_first_release_predicts(model):
    """tests/serving checks the exports of these runs against their predictions."""
    save("input.png", noise())
    [prediction] = run(model, "--mode predict --model_dir run --inputs input.png")["predictions"]
    assert prediction.keys() & {"top", "mask", "detections"}


@since_0_3
@pytest.mark.slow
def test_a_stored_tracker_goes_on_with_its_run(version, monkeypatch):
    import wandb

    shutil.copytree(HERE / version / "unet", ".", dirs_exist_ok=True)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("", "CACHE_", "CONFIG_", "DATA_"):
        monkeypatch.setenv(f"WANDB_{kind}DIR", str(Path.cwd()))
    run_id = read_json("run/tracker.json")["ids"]["wandb"]
    try:
        run("unet", "--model_dir run --data_dir data --tracker wandb --max_train_steps 3")
    finally:
        wandb.teardown()
    assert [store.name for store in Path("wandb").glob("offline-*/*.wandb")] == [
        f"run-{run_id}.wandb"
    ]


@since_0_3
@pytest.mark.slow
def test_a_stored_audit_is_kept_and_fits_the_one_of_today(version):
    shutil.copytree(HERE / version / "unet", ".", dirs_exist_ok=True)
    stored = Path("run/audit.jsonl").read_text()
    run("unet", "--model_dir run --data_dir data --audit --max_train_steps 3")
    [kept] = Path("run/earlier").glob("*/audit.jsonl")
    assert kept.read_text() == stored
    today = Path("run/audit.jsonl").read_text()
    for before, now in zip(stored.splitlines(), today.splitlines(), strict=False):
        assert json.loads(now).keys() >= json.loads(before).keys() - {"hazards"}
    assert json.loads(today.splitlines()[0])["format_version"] == 2


@every_release
def test_stored_keras_weights_load(model):
    config, (settings_class, task_class) = read_json("run/config.json"), classes_of(model)
    keras.backend.clear_session(free_memory=False)
    settings = settings_class.create({}, stored_settings())
    network = task_class(settings, Data(facts=config["data"]["facts"])).model
    network.load_weights("run/model.weights.h5")
    arrays = with_averages(decode(Checkpoints(Path("run")).read())[0])
    expected = {name: array for name, array in arrays.items() if name.startswith("model/")}
    np.testing.assert_equal({f"model/{w.path}": w.numpy() for w in network.weights}, expected)


@every_release
def test_released_flags_keep_their_defaults(model):
    stored, (settings_class, _) = stored_settings(), classes_of(model)
    overrides = flags.parse(settings_class, Path("flags.txt").read_text().split())
    # The run has chosen its micro-batches, and the command has given the others.
    no_defaults = "micro_batch_size data_dir model_dir max_train_steps audit tracker"
    overrides |= {name: stored[name] for name in no_defaults.split() if name in stored}
    settings = settings_class.create(overrides)
    assert json.loads(json.dumps({name: getattr(settings, name) for name in stored})) == stored
