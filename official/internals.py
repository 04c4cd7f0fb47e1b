"""Every use of a private part of Keras or TensorFlow. Importing this checks that all still exist.

Most of them would fail loudly once renamed. An override would not: it would just stop being
called, and Keras would then multiply the gradient by the number of replicas. Attributes that
only instances have cannot be looked up here, and are covered by the tests.
"""

import contextlib
import functools
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf
from keras.src.losses import loss as keras_loss
from keras.src.saving import keras_saveable
from keras.src.trainers import compile_utils, data_adapters
from keras.src.utils import backend_utils, tracking
from tensorflow.python.distribute import (
    collective_all_reduce_strategy,
    device_util,
    distribute_lib,
    values,
)
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import auto_control_deps, ops
from tensorflow.python.ops import control_flow_v2_func_graphs, gen_math_ops, handle_data_util

from official.errors import UserError

_HOOKS = {
    keras: [
        "Layer._flatten_layers",
        "Model._compute_loss",
        "Model._flatten_metrics_in_order",
        "src.backend.compute_output_spec",
        "src.backend.tensorflow.trainer",
        "src.utils.is_default",
        "Optimizer._all_reduce_sum_gradients",
        "optimizers.Adam._get_variable_index",
    ],
    keras_loss: ["scale_loss_for_distribution", "unscale_loss_for_distribution"],
    tf: [
        "Operation._set_attr",
        "distribute.CrossDeviceOps._all_reduce",
        "distribute.CrossDeviceOps._gather_implementation",
        "distribute.CrossDeviceOps._num_between_graph_workers",
    ],
    collective_all_reduce_strategy: [
        "CollectiveAllReduceExtended._call_for_each_replica",
        "CollectiveAllReduceExtended._enable_check_health",
        "CollectiveAllReduceExtended._experimental_distribute_dataset",
        "CollectiveAllReduceExtended._get_variable_creator_initial_value",
        "CollectiveAllReduceExtended._initialize_local_devices",
        "CollectiveAllReduceExtended._initialize_single_worker",
        "CollectiveAllReduceExtended._use_merge_call",
    ],
    concrete_function: ["ConcreteFunction._call_flat"],
    context: [
        "Context.configure_coordination_service",
        "Context.function_call_options",
        "FunctionCallOptions.config_proto_serialized",
    ],
    auto_control_deps: ["AutomaticControlDependencies.run_independently"],
    device_util: ["canonicalize"],
    distribute_lib: [
        "UpdateContext",
        "_get_default_replica_mode",
        "_pop_per_thread_mode",
        "_push_per_thread_mode",
    ],
    gen_math_ops: ["add_n"],
    handle_data_util: ["get_resource_handle_data"],
    ops: ["gradient_registry._registry"],
    values: ["Mirrored"],
}


def check() -> None:
    """Raises `UserError` if the installed Keras or TensorFlow lacks a hook."""
    for module, paths in _HOOKS.items():
        for path in paths:
            try:
                operator.attrgetter(path)(module)
            except AttributeError:
                raise UserError(
                    f"Samestep needs {module.__name__}.{path}, which TensorFlow {tf.__version__} "
                    f"with Keras {keras.__version__} lacks. Install the tested versions, with "
                    "`pip install --constraint constraints.txt .` in a Samestep checkout."
                ) from None


check()


# Keras's layers


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model itself, and its layers at any depth."""
    return model._flatten_layers()


def has_seed_generator(layer: keras.Layer) -> bool:
    return bool(layer._seed_generators)


def mask_of(outputs: Any) -> tf.Tensor | None:
    return getattr(outputs, "_keras_mask", None)


# What a loss may find on an output. Cross-entropy takes the logits behind a sigmoid or softmax.
ATTACHMENTS = ("mask", "logits")


def attachments(output: tf.Tensor) -> dict[str, tf.Tensor]:
    found = {name: getattr(output, f"_keras_{name}", None) for name in ATTACHMENTS}
    if found["logits"] is None and output.op.type in ("Sigmoid", "Softmax"):
        found["logits"] = output.op.inputs[0]
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def attach(output: tf.Tensor, name: str, tensor: tf.Tensor) -> None:
    setattr(output, f"_keras_{name}", tensor)


def given_seeds(model: keras.Layer) -> dict[int, int]:
    """For each generator that was made with a seed: the id of its state, and that seed."""
    return {
        id(generator.state): generator._initial_seed
        for layer in all_layers(model)
        for generator in layer._seed_generators
        if generator._initial_seed is not None
    }


def is_seed_state(variable: keras.Variable) -> bool:
    return bool(variable.name == "seed_generator_state")


def backing_variable(variable: keras.Variable) -> tf.Variable:
    """Unlike `variable.value`, it asks no scope."""
    return variable._value


@contextlib.contextmanager
def unscaled_losses() -> Iterator[None]:
    """Meanwhile, Keras's losses are not divided by the number of replicas."""

    def unchanged(value: tf.Tensor) -> tf.Tensor:
        return value

    names = ("scale_loss_for_distribution", "unscale_loss_for_distribution")
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.callback(setattr, keras_loss, name, getattr(keras_loss, name))
            setattr(keras_loss, name, unchanged)
        yield


@contextlib.contextmanager
def watching(
    variables: Iterable[keras.Variable], on_use: Callable[[keras.Variable], None]
) -> Iterator[None]:
    """Meanwhile, `on_use` is called before Python reads or assigns any of these."""

    def get(variable: keras.Variable) -> tf.Variable:
        on_use(variable)
        return vars(variable)["_value"]

    watched = type("Variable", (keras.Variable,), {"_value": property(get)})
    with contextlib.ExitStack() as stack:
        for variable in variables:
            stack.callback(setattr, variable, "__class__", type(variable))
            variable.__class__ = watched
        yield


# Keras's `fit`


def call_model(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def compiled_loss(model: keras.Model, y: Any, outputs: Any, sample_weight: Any) -> tf.Tensor | None:
    """The loss that `compile` was given, without the model's own."""
    return model._compile_loss(y, outputs, sample_weight) if model._compile_loss else None


def compute_loss(model: keras.Model, *arguments: Any) -> tf.Tensor:
    """Calls `model.compute_loss`, with or without its last argument, `training`."""
    return model._compute_loss(*arguments)


def loss_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    """The metric "loss", and that of each output if there are several."""
    return [model._loss_tracker, *(model._compile_loss.metrics if model._compile_loss else ())]


def metrics_within(metric: keras.Metric) -> list[keras.Metric]:
    return metric.metrics if isinstance(metric, compile_utils.CompileMetrics) else [metric]


def in_order_of_metrics(model: keras.Model, logs: Mapping[str, Any]) -> Any:
    """What `evaluate` returns."""
    return model._flatten_metrics_in_order(logs)


def restored_epoch(model: keras.Model) -> int | None:
    """Where the callback `BackupAndRestore` wants training to start."""
    return model._initial_epoch


def build_for(model: keras.Model, x: Any, y: Any, sample_weight: Any, scores: bool) -> None:
    """Makes the variables of the layers and, with `scores`, the metrics, from `KerasTensor`s."""
    parts = [model._compile_loss, model._compile_metrics] if scores else []
    if all(part is None or part.built for part in [*all_layers(model), *parts]):
        return
    infer = keras.src.backend.compute_output_spec
    outputs = infer(functools.partial(call_model, model, training=False), x)
    if scores:
        infer(model.compute_metrics, x, y, outputs, sample_weight)
        infer(compiled_loss, model, y, outputs, sample_weight)


def data_adapter(x: Any, y: Any, sample_weight: Any, shuffle: bool) -> Any:
    return data_adapters.get_data_adapter(x, y, sample_weight, shuffle=shuffle)


def acts_on_batches(callbacks: keras.callbacks.CallbackList, purpose: str) -> bool:
    """Whether a callback has code for a batch, which may use or change the model."""
    prefixes = [f"on_{purpose}_batch", *["on_batch"] * (purpose == "train")]
    return any(
        not keras.src.utils.is_default(getattr(callback, f"{prefix}_{moment}"))
        for callback in callbacks.callbacks
        if type(callback) is not keras.callbacks.ProgbarLogger
        and not getattr(callback, "async_safe", False)
        for prefix in prefixes
        for moment in ("begin", "end")
    )


# Copies of Keras's objects

KERAS_OBJECTS = (keras_saveable.KerasSaveable, backend_utils.DynamicBackend)
LOOKUP_TABLES = (tf.lookup.StaticHashTable, tf.lookup.experimental.MutableHashTable)


def table_content(table: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The keys, the values and the default."""
    return (*table.export(), table._default_value)


def reduce_tracked(value: Any) -> tuple[Any, ...] | None:
    """Pickles the containers that Keras puts into attributes as plain ones."""
    if type(value).__module__ != tracking.__name__:
        return None
    if isinstance(value, dict):
        return dict, (), None, None, iter(value.items())
    if isinstance(value, list):
        return list, (), None, iter(value)
    return (set, (list(value),)) if isinstance(value, set) else None


def optimizer_key(variable: tf.Variable) -> str:
    """What a built optimizer finds a variable's slots by."""
    return str(variable._unique_id)


def set_optimizer_key(variable: tf.Variable, key: str) -> None:
    getattr(variable, "_primary", variable)._unique_id = key


# Keras's optimizers


def drop_all_reduce(optimizer: keras.Optimizer) -> None:
    """Does for an existing optimizer what `OptimizerWithoutAllReduce` does."""
    vars(optimizer)["_all_reduce_sum_gradients"] = list


class OptimizerWithoutAllReduce(keras.Optimizer):
    """For gradients that are global sums already. Keras has no switch for its own all-reduce."""

    def _all_reduce_sum_gradients(self, gradients_and_variables: Any) -> Any:
        return gradients_and_variables


@contextlib.contextmanager
def updating_first_replica(optimizers: Sequence[keras.Optimizer]) -> Iterator[None]:
    """Meanwhile, assignments and `optimizers` change only the first copy of a mirrored variable.

    Otherwise each of them would be repeated for every copy.
    """

    def update(variable: Any, function: Any, args: Sequence[Any] = (), group: bool = True) -> Any:
        return function(variable, *args)

    direct = types.SimpleNamespace(extended=types.SimpleNamespace(update=update))
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            strategy = optimizer._distribution_strategy
            stack.callback(object.__setattr__, optimizer, "_distribution_strategy", strategy)
            object.__setattr__(optimizer, "_distribution_strategy", direct)
        # The caller may be in a strategy's scope, where Keras would take yet another way.
        distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
        stack.callback(distribute_lib._pop_per_thread_mode)
        with distribute_lib.UpdateContext(0):
            yield


def adam_slots(adam: keras.optimizers.Adam, variable: tf.Variable) -> tuple[Any, Any]:
    """The first and the second moment of `variable`."""
    index = adam._get_variable_index(variable)
    return adam._momentums[index].value, adam._velocities[index].value


def momentum_slot(sgd: keras.optimizers.SGD, variable: tf.Variable) -> Any:
    return sgd.momentums[sgd._get_variable_index(variable)].value


# TensorFlow's graphs

stock_add_n: Callable[..., tf.Tensor] = gen_math_ops.add_n


def replace_add_n(add_n: Callable[..., tf.Tensor]) -> None:
    """Has `tf.add_n`, and TensorFlow's own sums of gradients, call `add_n(inputs, name)`."""
    gen_math_ops.add_n = tf.raw_ops.AddN = add_n


@contextlib.contextmanager
def replacing_gradients(by_op: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Meanwhile, the gradient of each of these ops is `function(stock_function, op, gradient)`."""
    registry = ops.gradient_registry._registry
    stock = {name: registry[name] for name in by_op}
    for name, function in by_op.items():
        registry[name] = {**stock[name], "type": functools.partial(function, stock[name]["type"])}
    try:
        yield
    finally:
        registry.update(stock)


def is_traced_into(graph: tf.Graph) -> bool:
    """Whether new ops go into `graph`, or into branches of a `tf.cond` in it."""
    current = tf.compat.v1.get_default_graph()
    while current is not graph and isinstance(
        current, control_flow_v2_func_graphs.CondBranchFuncGraph
    ):
        current = current.outer_graph
    return current is graph


def call_options(**grappler: Any) -> Any:
    """The options with which functions are called, but for these fields of `RewriterConfig`."""
    options = context.context().function_call_options
    config = tf.compat.v1.ConfigProto.FromString(options.config_proto_serialized)
    rewriter = config.graph_options.rewrite_options
    rewriter.MergeFrom(type(rewriter)(**grappler))
    return context.FunctionCallOptions(options.executor_type, config)


@contextlib.contextmanager
def calling_with(options: Any) -> Iterator[None]:
    """Functions that this thread calls meanwhile get those options."""
    eager = context.context()
    before, eager.function_call_options = eager.function_call_options, options
    try:
        yield
    finally:
        eager.function_call_options = before


def call_unchecked(graph: Any, tensors: Sequence[tf.Tensor], captured: Sequence[tf.Tensor]) -> Any:
    """Calls a concrete function with `captured` for its captures, and checks no signature."""
    return graph._call_flat(tensors, list(captured))


def record_variable_shapes(graph: tf.Graph) -> None:
    """Else a function that is not inlined is optimized without them, and keeps idle sums."""
    attribute = tf.compat.v1.AttrValue
    for handle in graph.internal_captures:
        if handle.dtype == tf.resource:
            parts = handle_data_util.get_resource_handle_data(handle).shape_and_type
            dtypes = attribute.ListValue(type=[part.dtype for part in parts])
            shapes = attribute.ListValue(shape=[part.shape for part in parts])
            if parts:  # A lookup table has none.
                handle.op._set_attr("_handle_dtypes", attribute(list=dtypes))
                handle.op._set_attr("_handle_shapes", attribute(list=shapes))


def always_run(result: tf.Tensor) -> tf.Tensor:
    """Keeps a collective from being pruned on a rank that does not use it, while others wait."""
    if not tf.executing_eagerly() and result.graph.experimental_acd_manager:
        result.graph.experimental_acd_manager.run_independently(result.op)
    return result


# TensorFlow's strategies

KERAS_TRAINER_MODULE = "keras.src.backend.tensorflow.trainer"


def disable_coordination_service() -> None:
    """That service aborts the process with a stack dump when it misses a peer."""
    context.context().configure_coordination_service(service_type="")


class ExtendedOnDevices(collective_all_reduce_strategy.CollectiveAllReduceExtended):
    """The inside of a MultiWorkerMirroredStrategy that takes `devices`, and not all GPUs."""

    _enable_check_health = False  # The watchdog does this, and can tell slow from dead.

    def __init__(self, devices: list[str], *arguments: object) -> None:
        self._chosen_devices = devices
        super().__init__(*arguments)

    def _initialize_local_devices(self, _: object, worker: str) -> tuple[tuple[str, ...], str]:
        device_type = tf.DeviceSpec.from_string(self._chosen_devices[0]).device_type
        return tuple(worker + device for device in self._chosen_devices), device_type


class Collectives(Protocol):
    """What another library must offer to carry a strategy with one replica in each process."""

    def size(self) -> int: ...

    def rank(self) -> int: ...

    def all_reduce(self, op: tf.distribute.ReduceOp, local: Any) -> Any: ...

    def all_gather(self, local: tf.Tensor, axis: int) -> tf.Tensor: ...

    def broadcast(self, local: tf.Tensor) -> tf.Tensor:
        """Returns the value that rank 0 has."""

    def check_caller(self) -> None:
        """Raises if the strategy is being used in a way that cannot work."""


class ExtendedOnCollectives(collective_all_reduce_strategy.CollectiveAllReduceExtended):
    """The inside of a MultiWorkerMirroredStrategy, with another library's collectives."""

    _task_type = "worker"
    _cluster_spec = None
    # These are asked anew each time, because the ranks of an elastic job change.
    _num_workers = property(lambda self: self._collectives.size())
    _id_in_cluster = _task_id = property(lambda self: self._collectives.rank())
    _is_chief = property(lambda self: self._collectives.rank() == 0)

    def __init__(
        self, strategy: tf.distribute.Strategy, device: str, collectives: Collectives
    ) -> None:
        self._collectives = collectives
        # The parent's own set-up would start TensorFlow's collectives.
        tf.compat.v1.distribute.StrategyExtended.__init__(self, strategy)
        self._initialize_single_worker([device])
        self._worker_device = device_util.canonicalize("/device:CPU:0")
        self._cross_device_ops = self._host_cross_device_ops = _CrossDeviceOps(collectives)
        self._communication_options = tf.distribute.experimental.CommunicationOptions()
        self._cfer_fn_cache = weakref.WeakKeyDictionary[Any, Any]()
        self.experimental_enable_get_next_as_optional = True

    def _use_merge_call(self) -> bool:
        return True

    def _call_for_each_replica(self, *args: Any, **kwargs: Any) -> Any:
        self._collectives.check_caller()
        return super()._call_for_each_replica(*args, **kwargs)

    def _experimental_distribute_dataset(self, *args: Any, **kwargs: Any) -> Any:
        self._collectives.check_caller()
        return super()._experimental_distribute_dataset(*args, **kwargs)

    def _get_variable_creator_initial_value(
        self, replica_id: int, device: str, primary_var: Any, **kwargs: Any
    ) -> Callable[[], tf.Tensor]:
        def from_rank_0() -> tf.Tensor:
            with tf.device(device):
                value = kwargs["initial_value"]
                value = value() if callable(value) else value
                value = getattr(value, "wrapped_value", value)  # If it comes from a checkpoint.
                return self._collectives.broadcast(tf.convert_to_tensor(value, kwargs.get("dtype")))

        return from_rank_0


class _CrossDeviceOps(tf.distribute.CrossDeviceOps):
    def __init__(self, collectives: Collectives) -> None:
        super().__init__()
        self._collectives = collectives

    @property
    def _num_between_graph_workers(self) -> int:
        return self._collectives.size()

    def reduce_implementation(self, op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return _deliver(lambda local: self._collectives.all_reduce(op, local), value, destinations)

    def batch_reduce_implementation(
        self, op: Any, pairs: Sequence[tuple[Any, Any]], options: Any
    ) -> list[Any]:
        return [self.reduce_implementation(op, *pair, options) for pair in pairs]

    def _all_reduce(self, op: Any, value: Any, replica_id: int, options: Any) -> Any:
        return tf.nest.map_structure(lambda local: self._collectives.all_reduce(op, local), value)

    def _gather_implementation(self, value: Any, destinations: Any, axis: int, options: Any) -> Any:
        return _deliver(lambda part: self._collectives.all_gather(part, axis), value, destinations)


def _deliver(collective: Callable[[Any], Any], value: Any, destinations: Any) -> Any:
    """Runs `collective` where this process's part of `value` is, and moves the result."""
    [local] = value.values
    with tf.device(local.device):
        result = collective(local)
    destination = getattr(destinations, "_primary", destinations)
    with tf.device(destination if isinstance(destination, str) else destination.device):
        return values.Mirrored([tf.identity(result)])
