"""The step as one graph: traced once, judged inside, and overlapped with the loop's own work."""

import pickle
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from official.command import cli, tuning
from official.datasets.pipeline import LocalBatchReader
from official.distribute.process_group import ProcessGroup
from official.engine import stopping
from official.engine.observers.input_watch import InputWatch
from official.engine.observers.observer import Observer, StepReport
from official.engine.tracing import reductions
from official.errors import RunError, UserError
from official.settings import flags
from tests.support import classes_of, run, words
from tests.support.toy import Scalar, regression, slope, source, toy


def test_a_model_is_traced_once_for_four_replicas():
    traces = []

    def loss(model, batch):
        traces.append(1)
        return regression(model, batch)

    data = source(x=[1, 2, 3, 6])
    _, task = classes = toy(loss, data, data)
    results = run(classes, "-ng 4")
    assert len(traces) == 2  # For training, and for evaluation.
    assert [float(copy) for copy in task.last.model.w.value.values] == [3] * 4
    assert results["eval"]["loss"] == (4 + 1 + 0 + 9) / 2 / 4


def test_each_replica_writes_its_own_copy_of_any_variable():
    def build_model(task):
        task.examples = tf.Variable(
            0,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )
        type(task).last = task
        return Scalar()

    def loss(model, batch):
        task.last.examples.assign_add(tf.size(batch["x"]))
        return slope(model, batch)

    _, task = classes = toy(loss, source(x=[1, 2, 3]), build_model=build_model)
    run(classes, "-ng 2")
    assert [int(copy) for copy in task.last.examples.values] == [2, 1]


def test_a_model_that_asks_for_its_replica_gets_the_right_one():
    def loss(model, batch):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return tf.cast(replica, tf.float32) * model.w

    _, task = classes = toy(loss, source(x=[0, 0, 0, 0]))
    run(classes, "-ng 4")
    assert task.last.model.w.numpy() == -(0 + 1 + 2 + 3) / 4


def test_a_model_that_was_made_too_early_is_refused():
    early = Scalar()
    with pytest.raises(UserError, match=r"The replicas have no copies of .*w"):
        run(toy(slope, source(x=[1, 2]), model=lambda: early), "-ng 2")


def test_an_error_of_the_model_gets_no_advice():
    def deterministic(model, batch):  # TensorFlow's message has this name.
        return tf.gather(batch["x"], 5 + tf.size(batch["x"])) * model.w

    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        run(toy(deterministic, source(x=[1])), "--deterministic")


def test_an_all_reduce_that_loses_examples_ends_the_run(monkeypatch):
    monkeypatch.setattr("official.engine.sums.fixed_point.all_reduce", lambda tensor, _: tensor)
    _, task = classes = toy(slope, source(x=[1, 2, 3, 4]))
    with pytest.raises(RunError, match="cover 2 examples, but the batch has 4"):
        run(classes, "-ng 2")
    assert [float(copy) for copy in task.last.model.w.value.values] == [0, 0]


def test_a_step_runs_while_the_last_is_reported_and_the_next_is_read(monkeypatch):
    """Step 2 and the report of step 1 wait for each other, as do step 2 and the third read."""
    meeting = threading.Barrier(3, timeout=60)
    reads = []

    def read(reader, stock=LocalBatchReader.read):
        reads.append(1)
        if len(reads) == 3:
            meeting.wait()
        return stock(reader)

    class Lagging(Observer):
        def must_know_now(self, number):
            return False

        def after_step(self, report):
            if report.number == 1:
                meeting.wait()

    def loss(model, batch):
        def meet(w):
            if w == -1:
                meeting.wait()
            return w

        return batch["x"] * model.w + 0 * tf.numpy_function(meet, [model.w.value], tf.float32)

    monkeypatch.setattr(LocalBatchReader, "read", read)
    settings_class, task = toy(loss, source(x=[1, 1, 1]))
    given = flags.parse(settings_class, words("-bs 1"))
    cli.run(settings_class, lambda: task, given, ["toy"], observers=[Lagging()])
    assert float(task.last.model.w) == -3


def test_running_out_of_memory_names_a_micro_batch_size_that_works():
    def loss(model, batch):
        too_many = tf.cast(tf.size(batch["x"]) > 2, tf.int64)
        return slope(model, batch) + tf.reduce_sum(tf.random.uniform([too_many * 2**58]))

    _, task = classes = toy(loss, source(x=[1, 2, 3, 6]))
    with pytest.raises(UserError, match=r"out of memory .* of 4\. Try --micro_batch_size 2\."):
        run(classes, "--micro_batch_size 4")
    run(classes, "--micro_batch_size 2")
    assert float(task.last.model.w) == -3


@pytest.mark.parametrize(
    ("model", "given", "replicas", "size"),
    [
        ("mnist", {}, 2, 64),
        ("resnet", {}, 1, 128),
        ("resnet", {"resnet_size": 50}, 1, 32),
        ("resnet", {"resnet_size": 50, "image_size": 448}, 2, 32),  # A group stays whole.
        ("unet", {"batch_size": 100}, 1, 50),
        ("detr", {}, 2, 2),
    ],
)
def test_a_gpu_takes_equal_pieces_of_its_share_that_fit(model, given, replicas, size):
    recipe = classes_of(model)[0].create({"use_synthetic_data": True, **given})
    assert tuning.make_plan(recipe, replicas, on_gpu=True).micro_batch_size == size


@pytest.mark.parametrize(("input_seconds", "warnings"), [(0.05, 0), (0.25, 1)])
def test_waiting_for_input_is_told_once(input_seconds, warnings, monkeypatch):
    told = []
    monkeypatch.setattr("official.engine.observers.input_watch.log.warning", told.append)
    watch = InputWatch(ProcessGroup(tf.distribute.OneDeviceStrategy("/CPU:0")), every_steps=10)
    for number in range(1, 31):
        watch.after_step(StepReport(number, [], None, 0, True, 1, input_seconds, []))
    assert ["waited for input 25% of the time" in text for text in told] == [True] * warnings


@settings(max_examples=12)
@given(
    st.lists(st.integers(-3, 2), max_size=3, unique_by=lambda axis: axis % 3),
    st.sampled_from([tf.reduce_sum, tf.reduce_mean]),
    st.booleans(),
)
def test_lean_gradients_have_the_bits_of_tensorflows(axes, reduce, keepdims):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(reduce(x, axes, keepdims))
        return tape.gradient(y, x)

    x = tf.random.stateless_normal([3, 7, 5], seed=[1, 2])
    with reductions.lean_gradients():
        lean = tf.function(gradient).get_concrete_function(tf.TensorSpec([None, None, 5]))
    assert np.array_equal(lean(x), gradient(x))
    assert "DynamicStitch" not in {op.type for op in lean.graph.get_operations()}


@pytest.mark.parametrize(
    "mean",
    [
        tf.reduce_mean,
        lambda values: 2 * tf.reduce_mean(values) + 1,
        lambda values: keras.losses.MeanSquaredError()(values[:, None], 0 * values[:, None]),
    ],
    ids=["plain", "scaled", "keras"],
)
def test_a_mean_in_the_loss_is_refused(mean):
    classes = toy(lambda model, batch: mean(slope(model, batch)), source(x=[1, 2, 3, 4]))
    with pytest.raises(UserError, match="loss term 'toy' is a mean"):
        run(classes, "--micro_batch_size 2")


def test_a_mean_as_a_metric_is_refused():
    def metrics(model, batch):
        return {"size": tf.reduce_mean(batch["x"])}

    with pytest.raises(UserError, match="metric 'size' is a mean"):
        run(toy(slope, source(x=[1, 2, 3, 4]), metrics=metrics), "--micro_batch_size 2")


def test_a_mean_times_its_count_is_a_sum():
    def total(model, batch):
        return tf.reduce_mean(slope(model, batch)) * tf.cast(tf.size(batch["x"]), tf.float32)

    classes = toy(total, source(x=[1, 2, 3, 4]))
    run(classes, "--micro_batch_size 3")
    assert float(classes[1].last.model.w) == pytest.approx(-2.5)


def test_a_normalizer_without_a_term_is_named_beside_the_terms():
    classes = toy(slope, source(x=[1]), normalizers=lambda task, batch: {"tyo": batch["x"]})
    with pytest.raises(UserError, match=r"\['tyo'\] belong to no loss term.*\['toy'\]"):
        run(classes)


def test_a_divergence_can_leave_a_process_pool():
    error = pickle.loads(pickle.dumps(stopping.not_finite(3, "the loss")))
    assert isinstance(error, stopping.NotFinite)
    assert str(error).startswith("At step 3, the loss") and "learning rate" in error.advice
