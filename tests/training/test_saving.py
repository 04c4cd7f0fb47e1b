"""Whatever ends a run, what it has trained is saved, and only what is fit to resume from."""

import threading
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from official.command.data import bad_examples, loading
from official.command.job import Job
from official.distribute.process_group import ProcessGroup
from official.engine import state
from official.engine.observers.recorder import Recorder
from official.engine.tracing import memory
from official.errors import RunError, UserError
from official.layers.convolution import convolve
from official.outputs.config import RunConfig
from official.run import checkpoints
from official.run.checkpoints import Checkpoints
from tests.datasets.writers import bands, noise, save, write_class_folders, write_text
from tests.distribute.scenarios import TWELVE_STEPS, squares
from tests.outputs.support import CLASSIFIER
from tests.support import classes_of, records, run
from tests.support.toy import Scalar, slope, source, toy

RUN = Checkpoints(Path("run"))
IMAGES = "--data_dir data --model_dir run --image_size 16 -bs 4 --bn_group_size 2 -te 2 -lr 1e-6"


def saved_w(step):
    arrays, _ = checkpoints.decode(RUN.path(step).read_bytes())
    return arrays["model/scalar/w"]


def push(model, batch):
    """Zero, with a slope of -x."""
    return batch["x"] * (tf.stop_gradient(model.w) - model.w)


def counting(loss=slope, steps=6, **members):
    """Each step adds 1 to w."""
    return toy(loss, source(x=[-1] * 4 * steps), **members)


@pytest.mark.parametrize("replicas", [1, 2])
def test_training_goes_on_during_a_save_and_does_not_change_its_snapshot(replicas, monkeypatch):
    has_gone_on, save = threading.Event(), Checkpoints.save

    def save_later(*arguments):
        assert has_gone_on.wait(60)
        save(*arguments)

    def summarize(task, metrics, examples, records):
        if task.model.w.numpy() == 5:
            has_gone_on.set()
        return {}

    monkeypatch.setattr(Checkpoints, "save", save_later)
    flags = "--model_dir run --checkpoint_every_steps 3 --log_every_steps 1 -ng"
    run(counting(summarize=summarize), flags, replicas)
    assert [saved_w(3), saved_w(6)] == [3, 6]


@pytest.mark.parametrize("optimizer", ["momentum", "adamw --weight_decay 0.1"])
def test_each_snapshot_resumes_to_the_same_bits(optimizer):
    flags = TWELVE_STEPS, "--model_dir run --optimizer", optimizer
    whole = run(squares(), *flags, "--checkpoint_every_steps 1 --keep_checkpoints 12")
    for step in (10, 5, 1):
        for later in range(step + 1, 13):
            RUN.path(later).unlink()
        assert run(squares(), *flags)["weights_sha256"] == whole["weights_sha256"]


def test_saves_by_the_clock_change_no_record():
    run(counting(steps=40), "--model_dir plain --checkpoint_every_seconds 0 --keep_checkpoints 99")
    run(counting(steps=40), "--model_dir run --checkpoint_every_seconds 1e-9 --keep_checkpoints 99")
    assert Checkpoints(Path("plain")).steps() == [40]
    assert RUN.steps()[0] == 1
    assert list(map(saved_w, RUN.steps())) == RUN.steps()
    assert records("run", "train") == records("plain", "train")


def test_an_error_in_the_task_costs_no_step():
    def summarize(task, metrics, examples, records):
        return {"inverse": 1 / int(task.model.w.numpy() - 4)}

    with pytest.raises(ZeroDivisionError):
        run(counting(summarize=summarize), "--model_dir run --log_every_steps 1")
    assert (RUN.steps(), saved_w(4)) == ([4], 4)


def test_nor_does_one_in_an_observer_that_runs_beside_the_next_step(monkeypatch):
    monkeypatch.setattr(Recorder, "after_step", lambda _, report: 1 / (report.number - 3))
    with pytest.raises(ZeroDivisionError):
        run(counting(), "--model_dir run")
    assert (RUN.steps(), saved_w(4)) == ([4], 4)


@pytest.mark.slow  # TensorFlow waits 10 seconds for memory.
@pytest.mark.parametrize("flags", ["", "-ng 2 --deterministic"])
def test_memory_that_runs_out_in_a_later_step_costs_no_step(flags):
    def greedy(model, batch):
        size = tf.where(model.w == 4, tf.constant(2**50, tf.int64), 1)
        return slope(model, batch) + tf.reduce_min(tf.fill([size], batch["x"][0]))

    with pytest.raises(UserError, match="ran out of memory"):
        run(counting(greedy), "--model_dir run --micro_batch_size 4", flags)
    assert (RUN.steps(), saved_w(4)) == ([4], 4)


def test_a_step_that_fails_in_its_update_is_not_saved():
    def penalty(weights):
        with tf.control_dependencies([tf.debugging.assert_less(weights, 3.5)]):
            return 0 * weights

    with pytest.raises(tf.errors.InvalidArgumentError):
        run(counting(model=lambda: Scalar(0, penalty)), "--model_dir run")
    assert RUN.steps() == []


def test_weights_before_a_loss_that_is_not_finite_push_out_no_others():
    def failing(model, batch):
        return slope(model, batch) + 0 / (model.w - 5)

    flags = "--model_dir run --checkpoint_every_steps 2 --keep_checkpoints 1"
    with pytest.raises(RunError, match="At step 6, the loss term 'toy' is not finite"):
        run(counting(failing), flags)
    assert RUN.steps() == [4, 5]


@pytest.mark.parametrize("replicas", [1, 2])
def test_weights_that_are_not_finite_are_never_saved(replicas):
    """The loss and the gradient are finite, but the second update overflows."""
    classes = toy(push, source(x=[1] * 8))
    with pytest.raises(RunError, match="At step 2 model/scalar/w is not finite"):
        run(classes, "--model_dir run --checkpoint_every_steps 1 -lr 3e38 -ng", replicas)
    assert RUN.steps() == [1]
    assert not Path("run/model.weights.h5").exists()


def test_a_mask_of_infinities_is_saved():
    def masked():
        model = Scalar()
        model.add_weight((), keras.initializers.Constant(-np.inf), trainable=False, name="mask")
        return model

    assert run(counting(model=masked))["step"] == 6


def test_replicas_that_differ_are_not_saved(monkeypatch):
    monkeypatch.setattr(state, "weights_by_replica", lambda *_: [[np.zeros(1)], [np.ones(1)]])
    with pytest.raises(RunError, match="weights of replica 1 differ"):
        run(counting(), "--model_dir run -ng 2")
    assert RUN.steps() == []


def cut(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-200])


def test_a_bad_evaluation_image_shows_before_the_first_step():
    write_class_folders(Path("data"), train=4, val=2)
    cut("data/val/dog/1.jpg")
    with pytest.raises(UserError, match=r"val/dog/1\.jpg cannot be read"):
        run(CLASSIFIER, IMAGES)
    assert not Path("run").exists()


@pytest.mark.slow
def test_one_that_shows_only_in_the_evaluation_costs_no_step(monkeypatch):
    write_class_folders(Path("data"), train=4, val=2)
    monkeypatch.setattr(bad_examples, "look_ahead", lambda *_: cut("data/val/dog/1.jpg"))
    with pytest.raises(UserError, match=r"val/dog/1\.jpg cannot be read"):
        run(CLASSIFIER, IMAGES)
    assert RUN.steps() == [2]


@pytest.mark.slow
@pytest.mark.parametrize("skipped_before", [0, 1])
def test_the_advice_for_a_training_image_that_goes_bad_works(skipped_before):
    write_class_folders(Path("data"), train=4 + skipped_before, val=2)
    if skipped_before:
        cut("data/train/cat/0.jpg")
    run(CLASSIFIER, IMAGES, "--max_train_steps 1", "--skip_bad_files" * skipped_before)
    cut("data/train/dog/2.jpg")
    if not skipped_before:
        with pytest.raises(UserError, match="leave it in its place and resume with --skip_bad"):
            run(CLASSIFIER, IMAGES)
    results = run(CLASSIFIER, IMAGES, "--skip_bad_files")
    assert results["skipped_files"][-1].endswith("dog/2.jpg")
    assert sum(record["examples"] for record in records("run", "train")) == 16 + 2 * skipped_before


def write_yolo():
    for index in range(5):
        save(f"data/images/{index}.png", noise(index))
        write_text(f"data/labels/{index}.txt", f"{index % 2} 0.5 0.5 0.4 0.4")


def write_stacks():
    for index in range(5):
        for folder, pixels in (("images", noise(index)), ("masks", bands(0, 1, 0, 1))):
            more = [Image.fromarray(pixels)] * 2
            save(f"data/{folder}/{index}.tif", pixels, save_all=True, append_images=more)


@pytest.mark.parametrize(("model", "write"), [("detr", write_yolo), ("unet", write_stacks)])
def test_the_data_of_any_model_stays_the_runs_when_a_file_is_emptied(model, write):
    settings_class, task_class = classes_of(model)

    def job(run_config, **flags):
        settings = settings_class.create({"data_dir": "data", **flags})
        process_group = ProcessGroup(tf.distribute.get_strategy())
        return Job(task_class, settings, Path("run"), run_config, None, process_group, None, 1)

    write()
    first = loading.load_data(job(None))
    loading.store_manifest(job(None), first)
    Path(first.data.train.name(0)).write_bytes(b"")
    later = loading.load_data(job(RunConfig(model, {}, first.identity), skip_bad_files=True))
    assert later.identity.train == first.identity.train
    assert len(later.data.train) == len(first.data.train)
    assert first.data.train.name(0) in later.skipped
    for index in range(len(later.data.train)):
        later.data.train.peek(index)


def test_a_micro_batch_that_cannot_fit_the_host_is_refused_before_it_is_read(monkeypatch):
    """The convolution keeps 32 x 32 x 3 floats of each image."""
    monkeypatch.setattr("official.engine.feed.Feed._read", lambda _: pytest.fail("It was read."))
    monkeypatch.setattr(memory, "host_limit", lambda: 100 * 32 * 32 * 3 * 4)
    flags = "--use_synthetic_data --max_train_steps 1 -bs 128 --micro_batch_size"
    with pytest.raises(UserError, match=r"micro-batch of 128\. Try --micro_batch_size 64"):
        run(CLASSIFIER, flags, 128)


def test_it_is_refused_before_all_groups_of_batch_norm_are_traced(monkeypatch):
    monkeypatch.setattr(memory, "host_limit", lambda: 2**30)
    spy = mock.Mock(wraps=tf.compat.v1.nn.fused_batch_norm)
    monkeypatch.setattr(tf.compat.v1.nn, "fused_batch_norm", spy)
    with pytest.raises(UserError, match=r"micro-batch of 4096\. Try --micro_batch_size 2048"):
        run("resnet", "--use_synthetic_data -bs 4096 --micro_batch_size 4096")
    assert spy.call_count == 19  # Once for each of ResNet-20's layers, and not 128 times.


@pytest.mark.parametrize("recomputes", [False, True])
def test_memory_that_is_shared_or_given_back_does_not_count(recomputes):
    kernel = tf.Variable(tf.ones([1, 1, 2, 2]))

    def block(images):
        hidden = convolve(images, kernel) + convolve(images, kernel)
        return convolve(hidden, kernel)

    @tf.function(input_signature=[tf.TensorSpec([None, 5, 5, 2])], autograph=False)
    def count(images):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((tf.recompute_grad(block) if recomputes else block)(images))
        tape.gradient(loss, kernel)
        return memory.bytes_kept(loss)

    assert count(tf.ones([1, 5, 5, 2])) == (0 if recomputes else 2) * 5 * 5 * 2 * 4
