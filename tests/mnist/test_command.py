"""The command as users run it: its outputs, its modes and its messages."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from official.datasets import digits
from official.errors import UserError
from official.mnist import model
from official.mnist.settings import MnistSettings
from tests.datasets.writers import write_idx_set
from tests.support import processes, records, run, serving, snapshot
from tests.support.processes import PYTHON


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mnist")
    done = processes.finish(PYTHON, "-m official.mnist --num_gpus 2 -te 2", cwd=folder)
    assert done.status == 0, done.output
    [model_dir] = (folder / "runs").iterdir()
    return model_dir, done.output


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copy")


def test_the_model_has_the_published_size():
    assert model.build().count_params() == 3_274_634


@pytest.mark.slow
def test_output_names_the_data_first_and_has_no_noise(trained):
    lines = trained[1].splitlines()
    assert "embedded digits" in lines[0]
    assert "2 CPU replicas stand in" in lines[1]
    ours = ("Data", "Warning: No GPU", "Model", "Layout", "step", "Finished", "See also", "Weights")
    assert [line for line in lines if not line.startswith(ours)] == []


def test_all_outputs_tell_the_same_story(trained):
    folder = trained[0]
    results = json.loads((folder / "results.json").read_text())
    expected = {"model": "mnist", "strategy": "mirrored", "device": "CPU", "num_replicas": 2}
    assert results.items() >= (expected | {"step": 64, "format_version": 1}).items()
    assert results["train_examples_per_second"] > 0
    accuracy = results["eval"]["accuracy"]
    assert accuracy > 0.9
    assert records(folder, "eval")[-1]["accuracy"] == accuracy
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert board.Scalars("eval/accuracy")[-1].value == pytest.approx(accuracy)
    network, test = model.build(), digits.read_splits()["eval"]
    network.load_weights(folder / "model.weights.h5")
    assert np.mean(np.argmax(network(test.images), 1) == test.labels) == accuracy
    assert (
        json.loads((folder / "config.json").read_text())["data"]["facts"]["class_names"][9] == "9"
    )


def test_eval_repeats_the_result(copy):
    before = json.loads((copy / "results.json").read_text())
    after = run("mnist", "--mode eval --model_dir", copy)
    assert after["weights_sha256"] == before["weights_sha256"]
    assert after["eval"] == pytest.approx(before["eval"])


def test_a_run_without_its_checkpoints_is_not_overwritten(copy):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(UserError, match="checkpoints are gone"):
        run("mnist", "--model_dir", copy)


@pytest.mark.slow
def test_predict_and_the_export_agree(copy, tmp_path):
    test = digits.read_splits()["eval"]
    # Dark on light, in colour and larger, as a scan would be.
    scans = 255 - test.images[::100].repeat(3, 1).repeat(3, 2).repeat(3, 3)
    (tmp_path / "scans").mkdir()
    for digit, scan in enumerate(scans):
        Image.fromarray(scan).save(tmp_path / f"scans/{digit}.png")
    run("mnist", "--mode predict --inputs scans --num_workers 2 --model_dir", copy)
    best = [entry["top"][0] for entry in json.loads((copy / "predictions.json").read_text())]
    assert sum(top["label"] == str(digit) for digit, top in enumerate(best)) >= 8
    run("mnist", "--mode export --export_dir saved --model_dir", copy)
    served = serving.serve(tmp_path / "saved", scans, tmp_path)["probabilities"]
    assert served.argmax(1).tolist() == [top["index"] for top in best]
    assert served.max(1) == pytest.approx([top["probability"] for top in best], abs=1e-5)


@pytest.mark.parametrize(
    "flags", ["--dtype bf16", "--dtype fp16", "--enable_xla", "--fp16_compression"]
)
@pytest.mark.slow
def test_other_arithmetic_takes_nearly_the_same_steps(flags, tmp_path):
    write_idx_set(tmp_path / "data", size=8)
    common = "--data_dir data -ng 2 -bs 8 --max_train_steps 2 --optimizer sgd -lr 0.1 -te 9"
    plain, other = (run("mnist", common, more) for more in ("", flags))
    assert other["eval"]["loss"] == pytest.approx(plain["eval"]["loss"], rel=5e-3)
    assert other["weights_sha256"] != plain["weights_sha256"] or flags == "--enable_xla"


@pytest.mark.slow
def test_noaugment_trains_as_no_shift_does(tmp_path):
    write_idx_set(tmp_path / "data", size=8)

    def first_loss(name, flags):
        run("mnist", "--data_dir data -bs 8 --max_train_steps 1 --model_dir", name, flags)
        return records(name, "train")[0]["loss"]

    unshifted = first_loss("unshifted", "--shift 0")
    assert first_loss("noaugment", "--shift 3 --noaugment") == unshifted
    assert first_loss("augmented", "--shift 3") != unshifted


def test_a_run_from_before_the_augment_flag_still_augments():
    assert MnistSettings.create({}, saved={"shift": 2}).augment


def test_help_is_grouped_and_needs_no_tensorflow():
    done = processes.finish(PYTHON, "-X importtime -m official.mnist --help")
    assert done.status == 0
    in_order = ["Everyday flags", "--data_dir", "--num_gpus, -ng", "--dropout", "--peer_timeout"]
    places = [done.output.index(text) for text in in_order]
    assert places == sorted(places)
    assert "| tensorflow" not in done.output


def cut_off(folder):
    path = folder / "data/train-images-idx3-ubyte"
    path.write_bytes(path.read_bytes()[:-5])


def mix_up(folder):
    shutil.copy(folder / "data/t10k-labels-idx1-ubyte", folder / "data/train-labels-idx1-ubyte")


def occupy(folder):
    (folder / "run").mkdir()
    config = {"format_version": 1, "model": "resnet", "settings": {}, "data": {}}
    (folder / "run/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("spoil", "flags", "message"),
    [
        (None, "--data_dir nowhere", "nowhere does not exist"),
        (cut_off, "", "train-images-idx3-ubyte is cut off"),
        (mix_up, "", "has 20 images, but .* has 10 labels"),
        (None, "-ds ps", "--distribution_strategy is 'ps'. Use one of: auto"),
        (occupy, "", "holds a run of resnet, not of mnist"),
        (None, "--mode eval", "holds no trained run"),
        (None, "--batch_size 0", "--batch_size is 0"),
        (None, "--batchsize 4", "Did you mean: batch_size"),
        (None, "--deterministic --fp16_compression", "Drop one"),
        (None, "--lr_steps 0.5", "needs --lr_schedule step"),
        (None, "--mode predict", "--inputs"),
        (None, "--nocpu_fallback -ng 2", "No GPU"),
        (None, "-ng 2 --all_reduce_alg nccl", "needs GPUs"),
    ],
)
def test_a_mistake_is_named_and_touches_nothing(tmp_path, spoil, flags, message):
    write_idx_set(tmp_path / "data")
    if spoil:
        spoil(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=message):
        run("mnist", "--data_dir data --model_dir run", flags)
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_two_workers_give_one_message_and_status_2(tmp_path):
    done = processes.finish(PYTHON, "-m official.mnist --num_workers 2 --data_dir nowhere")
    assert done.status == 2
    assert done.output == f"Error: {tmp_path}/nowhere does not exist. Check --data_dir.\n"
    assert snapshot(tmp_path) == {}
