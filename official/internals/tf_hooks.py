"""The private parts of TensorFlow that change how a function is traced and called."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import auto_control_deps, ops, random_seed
from tensorflow.python.framework import config as framework_config
from tensorflow.python.ops import (
    control_flow_v2_func_graphs,
    gen_math_ops,
    gen_random_ops,
    handle_data_util,
    math_ops,
    resource_variable_ops,
)

from official import internals

HOOKS = {
    tf: ["Operation._set_attr"],
    ag_ctx: ["ControlStatusCtx", "Status.ENABLED"],
    concrete_function: ["ConcreteFunction._call_flat"],
    context: ["Context.function_call_options", "FunctionCallOptions.config_proto_serialized"],
    auto_control_deps: ["AutomaticControlDependencies.run_independently"],
    gen_math_ops: ["add_n", "erfc", "reciprocal", "rsqrt"],
    gen_random_ops: [
        "random_gamma",
        "random_standard_normal",
        "random_uniform",
        "random_uniform_int",
    ],
    framework_config: ["is_op_determinism_enabled"],
    random_seed: ["get_seed"],
    math_ops: ["erfc", "reciprocal", "rsqrt"],
    handle_data_util: ["get_resource_handle_data"],
    ops: ["gradient_registry._registry"],
    resource_variable_ops: ["variable_accessed"],
}
internals.check(HOOKS)


stock_add_n: Callable[..., tf.Tensor] = gen_math_ops.add_n


def replacing_add_n(add_n: Callable[..., tf.Tensor]) -> contextlib.ExitStack:
    """Has `tf.add_n`, and TensorFlow's own sums of gradients, call `add_n(inputs, name)`."""
    return internals.setting([(gen_math_ops, "add_n", add_n), (tf.raw_ops, "AddN", add_n)])


stock_erfc: Callable[..., tf.Tensor] = gen_math_ops.erfc


def replacing_math(**functions: Callable[..., tf.Tensor]) -> contextlib.ExitStack:
    """Has `tf.math.NAME`, and TensorFlow's own uses of it, call `function(x, name)`."""
    modules = (gen_math_ops, math_ops, tf.math, tf.compat.v1.math, tf.compat.v1)
    return internals.setting([(module, *each) for each in functions.items() for module in modules])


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
