"""Traces a model's own `train_step`, `test_step` or `predict_step`, as one device would run it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import keras
import numpy as np
import optree
import tensorflow as tf

from official.engine.sums import moving_averages
from official.errors import UserError
from official.internals import graph_hooks, keras_hooks, tf_hooks
from official.keras_fit import batches, fused_norm, fused_updates, guard
from official.keras_fit.draws import Draws
from official.keras_fit.guard import Guard
from official.keras_fit.settings import FitSettings
from official.layers import context
from official.portable import determinism, processors

Purpose = Literal["train", "test", "predict"]  # Keras's words, as in `test_step`.
Specs = Mapping[str, tf.TensorSpec]  # Of a batch's fields.


@dataclasses.dataclass(frozen=True)
class Result:
    """What a step has given."""

    returned: Any  # As the model's step returns it, in arrays.
    all_finite: bool  # If not, its loss or gradient was not finite, and it has changed nothing.
    gradients: dict[str, np.ndarray]  # Only for `audit`.


class TracedStep:
    """The step for batches that fit `specs`.

    Its graph takes the fields, and returns a list: a vector with all scalars, so that they take one
    copy from a GPU, and then the other tensors.

    Args:
        model: The user's own.
        purpose: Which of its steps.
        structure: As in `GlobalBatch`.
        specs: Those of the fields.
        settings: The flags.
        random_state: As `Draws` takes it.

    Attributes:
        function: The concrete function.
        captured: What that takes after the fields: handles and constants.
        variables: Those whose handles are among them, by the id of the handle.
        optimizers: Those that it uses.
        differentiates_batch_norm_twice: As a gradient penalty may.
    """

    def __init__(
        self,
        model: keras.Model,
        purpose: Purpose,
        structure: Any,
        specs: Specs,
        settings: FitSettings,
        random_state: tf.Variable,
    ) -> None:
        self.purpose = purpose
        self.specs = specs
        self._outputs: Any = None  # Their structure, once the step is traced.
        self.optimizers: list[keras.Optimizer] = []
        self.differentiates_batch_norm_twice = False
        self._model = model
        self._structure = structure
        self._settings = settings
        self._random_state = random_state
        guard.all_finite()  # It must not be made inside the function.
        function = tf.function(self._step, autograph=False)
        with explaining(model, purpose), self._arithmetic():
            self.function = function.get_concrete_function(*specs.values())
        self.captured: list[tf.Tensor] = self.function.captured_inputs
        self.variables = {id(each.handle): each for each in self.function.variables}

    @functools.cached_property
    def nodes(self) -> list[Any]:
        """As `graph_hooks.all_nodes` gives them, which copies the whole graph."""
        return graph_hooks.all_nodes(self.function.graph)

    @property
    def trains_batch_norm(self) -> bool:
        norms = (node for node in self.nodes if node.op == "FusedBatchNormV3")
        return any(node.attr["is_training"].b for node in norms)

    def result(self, outputs: Sequence[np.ndarray]) -> Result:
        all_finite, *scalars = outputs[0]
        leaves: list[Any] = list(outputs[1:])
        for (place, dtype), scalar in zip(self._scalars.items(), scalars, strict=True):
            leaves.insert(place, dtype(scalar))
        returned, gradients = self._outputs.unflatten(leaves)
        return Result(returned, bool(all_finite), gradients)

    def _step(self, *fields: tf.Tensor) -> list[tf.Tensor]:
        data = batches.unpack(self._structure, dict(zip(self.specs, fields, strict=True)))
        batch_size = fields[0].shape[0]
        draws, watch = Draws(self._random_state), Guard()
        keys = draws.example_keys(tf.shape(fields[0])[0] if batch_size is None else batch_size)
        layers = context.Context(keys, group_size=batch_size or 1)
        with contextlib.ExitStack() as stack:
            stack.enter_context(context.using(layers))
            stack.enter_context(fused_norm.fusing())
            stack.enter_context(fused_updates.fusing())
            if self._settings.deterministic:
                stack.enter_context(draws.replacing_tf_random())
            if self.purpose == "train":
                stack.enter_context(watch.watching())
            returned = tf_hooks.undecorated_method(self._model, f"{self.purpose}_step")(data)
            _move_averages(layers, watch.optimizers)
            draws.end_step(has_used_keys=bool(keys.consumers()))
        self.optimizers = watch.optimizers
        return self.flatten(returned, watch.gradients if self._settings.audit else {})

    def flatten(self, returned: Any, gradients: Mapping[str, Any]) -> list[tf.Tensor]:
        nest: Any = returned, dict(gradients)
        leaves, self._outputs = optree.tree_flatten(nest)
        if any(isinstance(leaf, tf.RaggedTensor | tf.SparseTensor) for leaf in leaves):
            raise UserError(
                f"`{self.purpose}_step` returns a ragged or sparse tensor.", advice="Make it dense."
            )
        tensors = list(map(tf.convert_to_tensor, leaves))
        self._scalars = {
            place: tensor.dtype.as_numpy_dtype
            for place, tensor in enumerate(tensors)
            if tensor.shape.rank == 0 and tensor.dtype.is_floating
        }
        scalars = [tensors[place] for place in self._scalars]
        others = [tensor for place, tensor in enumerate(tensors) if place not in self._scalars]
        all_finite = guard.all_finite().read_value() if self.purpose == "train" else True
        return [tf.stack([tf.cast(each, tf.float64) for each in (all_finite, *scalars)]), *others]

    @contextlib.contextmanager
    def _arithmetic(self) -> Iterator[None]:
        def note(stock: Any, *arguments: Any) -> Any:
            self.differentiates_batch_norm_twice = True
            return stock(*arguments)

        with contextlib.ExitStack() as stack:
            stack.enter_context(tf_hooks.replacing_gradients({"FusedBatchNormGradV3": note}))
            if self._settings.deterministic:
                stack.enter_context(determinism.tracing())
            if self._settings.portable:
                stack.enter_context(processors.tracing())
            yield


def check_model(model: Any, purposes: Sequence[Purpose]) -> None:
    """Refuses a model whose steps are no graphs."""
    if not isinstance(model, keras.Model):
        raise UserError(f"This takes a Keras 3 model, and not a {type(model).__name__}.")
    if list(purposes) != ["predict"] and not model.compiled:
        raise UserError("The model is not compiled.", advice="Call `model.compile` first.")
    has_stock_step = not keras_hooks.overrides(model, "train_step")
    if "train" in purposes and has_stock_step and model.optimizer is None:
        raise UserError("The model was compiled without an optimizer.", advice="Give it one.")
    for purpose in purposes:
        if keras_hooks.overrides(model, f"make_{purpose}_function"):
            raise UserError(
                f"{type(model).__name__} overrides `make_{purpose}_function`, which would not be "
                "called.",
                advice=f"Override `{purpose}_step` instead.",
            )
    if model.run_eagerly:
        raise UserError(
            "The step always runs as a graph.", advice="Drop run_eagerly=True from `compile`."
        )


@contextlib.contextmanager
def explaining(model: keras.Model, purpose: Purpose) -> Iterator[None]:
    """The error's cause has the traceback into the user's code."""
    try:
        yield
    except (TypeError, ValueError) as error:
        step = f"{type(model).__name__}.{purpose}_step"
        raise UserError(f"`{step}` cannot be traced with this data. {error}") from error


def _move_averages(layers: context.Context, optimizers: Sequence[keras.Optimizer]) -> None:
    """Those of our own batch norm, which leaves that to the step. They warm up as in a task."""

    @functools.cache
    def rate_for(momentum: float) -> Any:
        if not optimizers:
            return 1 - momentum
        step = tf.maximum(optimizers[0].iterations, 1)  # It is 0 while gradients accumulate.
        return moving_averages.rate_at(step, momentum)

    for key, (variable, momentum) in layers.averages.items():
        weight, values = layers.totals[key][0], layers.totals[key][1:]
        mean = tf.reshape(values / weight, variable.shape)
        variable.assign_sub((variable - mean) * tf.cast(rate_for(momentum), mean.dtype))
