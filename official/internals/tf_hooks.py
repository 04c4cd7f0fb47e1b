"""The private parts of TensorFlow: of its graphs and its strategies."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.distribute import (
    collective_all_reduce_strategy,
    cross_device_utils,
    device_util,
    values,
)
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import auto_control_deps, ops, random_seed
from tensorflow.python.framework import config as framework_config
from tensorflow.python.ops import (
    collective_ops,
    control_flow_v2_func_graphs,
    gen_math_ops,
    gen_random_ops,
    handle_data_util,
    math_ops,
    resource_variable_ops,
)

from official import internals

HOOKS = {
    tf: [
        "Operation._set_attr",
        "distribute.CrossDeviceOps._all_reduce",
        "distribute.CrossDeviceOps._gather_implementation",
        "distribute.CrossDeviceOps._num_between_graph_workers",
        "distribute.ReplicaContext._replica_id",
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
    ag_ctx: ["ControlStatusCtx", "Status.ENABLED"],
    collective_ops: ["all_to_all_v2"],
    concrete_function: ["ConcreteFunction._call_flat"],
    context: [
        "Context.configure_coordination_service",
        "Context.function_call_options",
        "FunctionCallOptions.config_proto_serialized",
    ],
    auto_control_deps: ["AutomaticControlDependencies.run_independently"],
    cross_device_utils: [
        "CollectiveReplicaLauncher._get_ordering_token",
        "CollectiveReplicaLauncher._next_instance_key",
    ],
    device_util: ["canonicalize"],
    gen_math_ops: ["add_n", "erfc", "reciprocal", "rsqrt"],
    gen_random_ops: ["random_standard_normal", "random_uniform", "random_uniform_int"],
    framework_config: ["is_op_determinism_enabled"],
    random_seed: ["get_seed"],
    math_ops: ["erfc", "reciprocal", "rsqrt"],
    handle_data_util: ["get_resource_handle_data"],
    ops: ["gradient_registry._registry"],
    resource_variable_ops: ["variable_accessed"],
    values: ["Mirrored"],
}
internals.check(HOOKS)


# TensorFlow's graphs

stock_add_n: Callable[..., tf.Tensor] = gen_math_ops.add_n


def replacing_add_n(add_n: Callable[..., tf.Tensor]) -> contextlib.ExitStack:
    """Has `tf.add_n`, and TensorFlow's own sums of gradients, call `add_n(inputs, name)`."""
    return _setting([(gen_math_ops, "add_n", add_n), (tf.raw_ops, "AddN", add_n)])


stock_erfc: Callable[..., tf.Tensor] = gen_math_ops.erfc


def replacing_math(**functions: Callable[..., tf.Tensor]) -> contextlib.ExitStack:
    """Has `tf.math.NAME`, and TensorFlow's own uses of it, call `function(x, name)`."""
    modules = (gen_math_ops, math_ops, tf.math, tf.compat.v1.math, tf.compat.v1)
    return _setting([(module, *each) for each in functions.items() for module in modules])


def _setting(attributes: Sequence[tuple[Any, str, Any]]) -> contextlib.ExitStack:
    """Sets them now. They stay so for good, unless the result is closed."""
    stack = contextlib.ExitStack()
    for module, name, value in attributes:
        stack.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)
    return stack


@contextlib.contextmanager
def replacing_random_ops(by_name: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """As `internals.replaced`, for the ops behind `tf.random`.

    In a graph, their `seed` then says whether the caller has given one, and `seed2` is that.
    """

    def get_seed(stock: Callable[..., Any], given: int | None) -> Any:
        return (int(given is not None), given or 0) if tf.inside_function() else stock(given)

    with (
        internals.replaced(gen_random_ops, **by_name),
        internals.replaced(random_seed, get_seed=get_seed),
    ):
        yield


@contextlib.contextmanager
def tracing_deterministically() -> Iterator[None]:
    """Some of TensorFlow's functions then choose other ops. Eager ones draw as before."""

    def is_enabled(stock: Callable[[], bool]) -> bool:
        return tf.inside_function() or stock()

    with internals.replaced(framework_config, is_op_determinism_enabled=is_enabled):
        yield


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


@contextlib.contextmanager
def watching(variable: tf.Variable, on_use: Callable[[], None]) -> Iterator[None]:
    """Meanwhile, `on_use` is called before Python reads or assigns the variable."""
    kind: Any = type(variable)
    vars(variable)["_on_use"] = on_use
    variable.__class__ = _watched(kind)
    try:
        yield
    finally:
        variable.__class__ = kind
        del vars(variable)["_on_use"]


@functools.cache
def _watched(kind: type) -> type:
    def handle(variable: tf.Variable) -> tf.Tensor:
        vars(variable)["_on_use"]()
        return vars(variable)["_handle"]

    return type(kind)(kind.__name__, (kind,), {"_handle": property(handle)})


def used_handle(variable: tf.Variable) -> tf.Tensor:
    """For a raw op. The function that is being traced then has the variable among its own."""
    resource_variable_ops.variable_accessed(variable)
    return variable.handle


def undecorated_method(owner: Any, name: str) -> Callable[..., Any]:
    """A method. If it is a `tf.function`, then its Python, to be traced anew with AutoGraph."""
    declared = inspect.getattr_static(type(owner), name)
    if name in vars(owner) or not isinstance(declared, tf.types.experimental.PolymorphicFunction):
        return getattr(owner, name)
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    converted = tf.__internal__.autograph.tf_convert(declared.python_function, enabled)
    return functools.partial(converted, owner)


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


def has_collectives(strategy: tf.distribute.Strategy) -> bool:
    """Whether its replicas may be in several processes."""
    return isinstance(strategy.extended, collective_all_reduce_strategy.CollectiveAllReduceExtended)


def all_to_all(replica: tf.distribute.ReplicaContext, rows: tf.Tensor) -> tf.Tensor:
    """The collective that such a strategy does not offer, launched as its all-reduce is."""
    extended = replica.strategy.extended
    if isinstance(extended, ExtendedOnCollectives):
        return extended._collectives.all_to_all(rows)
    launcher = extended._cross_device_ops._launchers[replica._replica_id]
    return collective_ops.all_to_all_v2(
        rows,
        launcher._group_size,
        launcher._group_key,
        launcher._next_instance_key(),
        communication_hint=extended._communication_options.implementation.value,
        ordering_token=launcher._get_ordering_token(),
    )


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

    def all_to_all(self, rows: tf.Tensor) -> tf.Tensor: ...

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
