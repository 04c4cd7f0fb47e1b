"""Finds out, before the first step, how a model's figures may be taken apart and put together."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from official.datasets.source import Batch, Rows
from official.errors import UserError
from official.internals import keras_hooks
from official.keras_fit import batches, scoring
from official.keras_fit.batches import GlobalBatch
from official.keras_fit.scoring import OutputNest
from official.layers import batch_norm, context
from official.training import graphs, hazards, linearity
from official.training.linearity import Kind, Linearity

Purpose = Literal["train", "test", "predict"]  # Keras's words, as in `test_step`.
_ROWS_TO_PROBE = 4  # In each half of a trial batch.
_ASSIGNING_OPS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


@dataclasses.dataclass(frozen=True)
class Treatment:
    """How the workers treat the batches of one purpose. Its fields can cross a `Link`."""

    structure: Any  # As in `GlobalBatch`.
    loss_kinds: list[str]  # The compiled loss's `Kind`, then those of the model's own losses.
    metric_kinds: list[str]  # That of the increment of each metric's variable.
    gathers_loss: bool  # The compiled loss needs the outputs of the global batch.
    gathers_metrics: bool  # A metric does.
    whole_batch_because: str  # If not empty, why a batch must take a single forward pass.
    has_batch_norm: bool
    is_random: bool

    @property
    def gathers_outputs(self) -> bool:
        return self.gathers_loss or self.gathers_metrics


def check_standard(model: Any, purposes: list[Purpose]) -> None:
    """Refuses a model that has steps of its own."""
    if not isinstance(model, keras.Model):
        raise UserError(f"This takes a Keras 3 model, and not a {type(model).__name__}.")
    if purposes != ["predict"] and not model.compiled:
        raise UserError("The model is not compiled. Call `model.compile` first.")
    if "train" in purposes and model.optimizer is None:
        raise UserError("The model was compiled without an optimizer. Give it one.")
    for step in (name.format(p) for p in purposes for name in ("{}_step", "make_{}_function")):
        if scoring.overrides(model, step):
            raise UserError(
                f"{type(model).__name__} overrides `{step}`, which would not be called. Put its "
                "loss into `compute_loss` or `add_loss`, or write a Task; see docs/keras.md."
            )
    if model.run_eagerly:
        raise UserError("The step always runs as a graph. Drop run_eagerly=True from `compile`.")
    if found := hazards.find(model, allowing_synchronized=True):
        raise UserError(found[0])


def build(model: keras.Model, purpose: Purpose, structure: Any, examples: Rows) -> None:
    """Makes the variables that Keras would make in its first step. Only shapes are looked at."""
    inputs = {
        name: keras.KerasTensor(array.shape, tf.as_dtype(array.dtype).name)
        for name, array in examples.items()
    }
    x, y, sample_weight = batches.unpack(structure, inputs)
    try:
        keras_hooks.build_for(model, x, y, sample_weight, scores=purpose != "predict")
    except (ValueError, TypeError) as error:
        raise UserError(f"The model or its loss does not take this data. {error}") from error
    if purpose == "train" and not model.trainable_variables:
        raise UserError("The model has no trainable weights. Set `trainable` on a layer.")
    if purpose == "train" and (
        other := [v for v in model.trainable_variables if v.dtype != "float32"]
    ):
        raise UserError(
            f"{other[0].path} is {other[0].dtype}, but weights must be float32. For 16 bits, use a "
            "mixed dtype policy."
        )
    if purpose == "train" and not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def examine(
    model: keras.Model, purpose: Purpose, batch: GlobalBatch
) -> tuple[Treatment, OutputNest]:
    """Traces a pass, and tries a few examples of `batch`. No variable changes."""
    found: list[tuple[Treatment, OutputNest]] = []

    def trace(fields: Batch, keys: tf.Tensor) -> None:
        with forward_pass(model, batches.unpack(batch.structure, fields), keys) as run:
            run.call(training=purpose == "train")
            treatment = _read_graph(model, purpose, run, batch.structure)
        found.append((treatment, OutputNest.of(run.outputs)))

    specs = {k: tf.TensorSpec([None, *v.shape[1:]], v.dtype) for k, v in batch.fields.items()}
    try:
        traced = graphs.trace(trace, specs, tf.TensorSpec([None, 2], tf.int64))
    except (TypeError, ValueError) as error:
        raise UserError(
            "The model, its loss or a metric cannot be traced for batches of any size. Take that "
            f"size from `keras.ops.shape(x)[0]`, and not from `x.shape[0]`. The error is: {error}"
        ) from error
    if any(node.op in _ASSIGNING_OPS for node in graphs.all_nodes(traced.graph)):
        raise UserError(
            "The model changes a variable in a way that each replica would do on its own. It "
            "assigns to a trainable weight or a tf.Variable: use a constraint or a callback. Or it "
            "has batch norm or a random layer inside a tf.function or a loop: take it out."
        )
    treatment, outputs = found[-1]
    if not treatment.whole_batch_because and batch.size > 1:
        reason = _mixing(model, purpose == "train", batch)
        treatment = dataclasses.replace(treatment, whole_batch_because=reason)
    return treatment, outputs


def _read_graph(
    model: keras.Model, purpose: Purpose, run: scoring.Pass, structure: Any
) -> Treatment:
    training = purpose == "train"
    norms = _batch_norms(model) if training else []
    reasons = []
    if any(getattr(layer, "synchronized", False) for layer in norms):
        reasons.append("its batch norm is synchronized")

    # What arises inside the model cannot be gathered.
    inside = Linearity()
    statistics = {id(variable) for layer in norms for variable in layer.variables}
    for variable, value in run.weight_updates():
        if not training:
            raise UserError(f"The model assigns to {variable.path} outside training. Do not.")
        if id(variable) not in statistics and inside.of_figure(value) is not Kind.MEAN:
            reasons.append(f"what it assigns to {variable.path} is no mean over the examples")
    treatment = Treatment(structure, [], [], False, False, "", bool(norms), run.has_drawn)
    if purpose == "predict":
        return dataclasses.replace(treatment, whole_batch_because=next(iter(reasons), ""))
    own_kinds = [inside.of_figure(loss) for loss in run.own_losses()]
    for variable, state, start in zip(
        run.metric_variables, run.metric_states(), run.starts, strict=True
    ):
        if linearity.terms_added(state, start) is None:
            raise UserError(
                f"A layer's metric does more than add to {variable.path}. Give it to `compile`."
            )
    metric_kinds = _of_increments(inside, run.metric_states(), run.starts)
    if Kind.COUPLED in own_kinds + list(metric_kinds.values()):
        reasons.append("a loss or metric of a layer is neither a sum nor a mean over the examples")

    # What follows from its outputs can.
    outputs = OutputNest.of(run.outputs).flatten(run.outputs)
    rows = keras.tree.flatten([run.x, run.y, run.sample_weight, outputs])
    known = [(tensor, Kind.ROWS) for tensor in rows if tensor is not None]
    known += [(loss, inside.of_figure(loss)) for loss in run.added_losses if not loss.shape.rank]
    before_loss = run.metric_states()
    loss = run.compiled_loss(training)
    before_metrics = run.metric_states()
    run.update_metrics()
    states = run.metric_states()
    # What is added to a metric must not depend on what it has gathered so far.
    known += [
        (old, Kind.COUPLED) for old, new in zip(run.starts, states, strict=True) if new is not old
    ]
    outside = Linearity(known)

    loss_kind = outside.of_figure(loss)
    of_loss = _of_increments(outside, before_metrics, before_loss)
    of_metrics = _of_increments(outside, states, before_metrics)
    of_metrics |= dict.fromkeys(_stock_counters(model, run) & of_metrics.keys(), Kind.SUM)
    loss_is_coupled = Kind.COUPLED in (loss_kind, *of_loss.values())
    has_only_outputs = not (
        scoring.computes_own_loss(model) or _reads_weights(loss, outputs, model)
    )
    if loss_is_coupled and not has_only_outputs:
        reasons.append("its loss couples the examples, and needs more than the outputs")

    metric_kinds |= of_loss | of_metrics
    return dataclasses.replace(
        treatment,
        loss_kinds=[kind.value for kind in (loss_kind, *own_kinds)],
        metric_kinds=[metric_kinds.get(index, Kind.SUM).value for index in range(len(states))],
        gathers_loss=loss_is_coupled and not reasons,
        gathers_metrics=Kind.COUPLED in of_metrics.values(),
        whole_batch_because=next(iter(reasons), ""),
    )


def _of_increments(
    kinds: Linearity, after: list[tf.Tensor], before: list[tf.Tensor]
) -> dict[int, Kind]:
    """By the index of each metric's variable that has changed."""
    pairs = enumerate(zip(after, before, strict=True))
    return {index: kinds.of_increment(new, old) for index, (new, old) in pairs if new is not old}


def _stock_counters(model: keras.Model, run: scoring.Pass) -> set[int]:
    """AUC, IoU and their like only count, but by ops that `Linearity` does not follow."""
    counters = {
        id(variable)
        for metric in scoring.metrics_of(model)
        if type(metric).__module__.startswith("keras.")
        and not isinstance(metric, keras.metrics.Mean | keras.metrics.Sum)
        for variable in metric.variables
    }
    return {index for index, v in enumerate(run.metric_variables) if id(v) in counters}


def _reads_weights(loss: tf.Tensor, outputs: Batch, model: keras.Model) -> bool:
    """Whether a trainable weight reaches the loss by another way than through the outputs."""
    handles = {id(keras_hooks.backing_variable(v).handle) for v in model.trainable_variables}
    weights = {inner.ref() for outer, inner in loss.graph.captures if id(outer) in handles}
    seen = {output.ref() for output in outputs.values()}
    waiting = [loss]
    while waiting:
        tensor = waiting.pop()
        if tensor.ref() not in seen:
            seen.add(tensor.ref())
            waiting += tensor.op.inputs
    return bool(seen & weights)


class _Trial(NamedTuple):
    outputs: list[np.ndarray]
    totals: list[np.ndarray]  # The layers' losses, metrics and other assignments.


def _mixing(model: keras.Model, training: bool, batch: GlobalBatch) -> str:
    """Says how the model lets one example's result depend on another, if it does.

    A graph of a whole model has too many kinds of ops to follow, so this tries it: on batches of
    two halves, a or c, and b or d. Batch norm is frozen meanwhile, and random layers repeat.
    """
    half = min(_ROWS_TO_PROBE, max(batch.size // 4, 1))
    rows = np.arange(4 * half).reshape(4, half) % batch.size
    a, b, c, d = rows if batch.size > 2 else rows[[0, 1, 1, 0]]

    def attempt(*halves: np.ndarray) -> _Trial:
        fields = {k: tf.constant(v[np.concatenate(halves)]) for k, v in batch.fields.items()}
        keys = tf.zeros([2 * half, 2], tf.int64)
        with forward_pass(model, batches.unpack(batch.structure, fields), keys) as run:
            run.call(training)
        totals = [tf.reduce_sum(loss) for loss in run.added_losses]
        totals += [value for _, value in run.updates.values()]
        outputs = keras.tree.flatten(run.outputs)
        return _Trial(list(map(np.asarray, outputs)), list(map(np.asarray, totals)))

    with _frozen(_batch_norms(model)):
        try:
            ab, ad, cb, cd = attempt(a, b), attempt(a, d), attempt(c, b), attempt(c, d)
        except (ValueError, tf.errors.InvalidArgumentError):
            return "it takes batches of one size only"
        if any(output.shape[:1] != (2 * half,) for output in ab.outputs):
            return "an output has no row for each example"
        # A row must not notice the other half, nor a sum or a mean which halves come together.
        outputs = zip(ab.outputs, ad.outputs, cb.outputs, strict=True)
        totals = zip(ab.totals, cd.totals, ad.totals, cb.totals, strict=True)
        mixes = not (
            all(_agree([x], [np.concatenate([y[:half], z[half:]])]) for x, y, z in outputs)
            and all(_agree(four[:2], four[2:]) for four in totals)
        )
        if not mixes:
            return ""
        pairs = zip(itertools.chain(*ab), itertools.chain(*attempt(a, b)), strict=True)
        repeats = all(_agree([first], [second]) for first, second in pairs)  # `tf.random` does not.
    return "its forward pass mixes the examples" if repeats else ""


def _agree(left: Any, right: Any) -> bool:
    """Whether the sums of two lists of arrays are the same, up to rounding."""
    dtype = tf.as_dtype(left[0].dtype)
    if not dtype.is_floating:
        return True  # Strings and indices follow from floats, which show more.
    terms = np.array([*left, *right], np.float64)
    difference = terms[: len(left)].sum(0) - terms[len(left) :].sum(0)
    rounding = 1e-5 if dtype.size > 2 else 3e-2
    return not np.any(np.abs(difference) > rounding * np.abs(terms).max(initial=0))


@contextlib.contextmanager
def forward_pass(model: keras.Model, data: Any, keys: tf.Tensor) -> Iterator[scoring.Pass]:
    run = scoring.Pass(model, data, keys)
    with context.using(context.Context(keys, group_size=1)), run:
        yield run


def _batch_norms(model: keras.Model) -> list[keras.Layer]:
    kinds = keras.layers.BatchNormalization | batch_norm.BatchNorm
    return [x for x in keras_hooks.all_layers(model) if isinstance(x, kinds) and x.trainable]


@contextlib.contextmanager
def _frozen(layers: list[keras.Layer]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            for part in (*layer.weights, layer):
                stack.callback(setattr, part, "trainable", part.trainable)
            layer.trainable = False
        yield
