"""Makes TensorFlow's results independent of timing, which `enable_op_determinism` does not.

TensorFlow's `AddN` starts with the first input whose buffer it may reuse, on CPUs and GPUs alike.
Whether it may depends on which other ops have finished with that buffer, so the rounding of a sum
of three or more floats changes from run to run. Such sums have three origins: `tf.add_n`, the
gradient of a tensor with several consumers, and Grappler, which turns `a + b + c` into one.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from official.errors import UserError
from official.internals import tf_hooks


def enable() -> None:
    """Call it before TensorFlow's first op, which fixes its threads and `tf.data`'s optimizer."""
    try:
        # An op's sums are split by its threads. On a GPU too, some ops run on the CPU.
        tf.config.threading.set_intra_op_parallelism_threads(1)
    except RuntimeError:
        raise UserError(
            "--deterministic must fix TensorFlow's threads before its first op, but this program "
            "has run one.",
            advice="Make models and tensors inside the task.",
        ) from None
    tf.config.experimental.enable_op_determinism()
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    tf_hooks.replacing_add_n(_add_in_order)


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """For a graph that is traced here, and run by a process that has called `enable`."""
    with tf_hooks.replacing_add_n(_add_in_order), tf_hooks.tracing_deterministically():
        yield


def refuse_races(nodes: Iterable[Any]) -> None:
    """Raises if `enable` could not make a traced step independent of timing."""
    for node in nodes:
        if node.op == "AddN" and _order_matters(node.attr["N"].i, node.attr["T"].type):
            raise UserError(
                "A part of the model was traced before this run, as a SavedModel is, and adds "
                "floats with tf.add_n, whose order depends on timing. So it cannot be "
                "deterministic.",
                advice="Build that part in this run, or drop that setting.",
            )


def _order_matters(num_terms: int, dtype: Any) -> bool:
    dtype = tf.as_dtype(dtype)
    return num_terms > 2 and (dtype.is_floating or dtype.is_complex)


def _add_in_order(inputs: Sequence[tf.Tensor], name: str | None = None) -> tf.Tensor:
    terms = [tf.convert_to_tensor(term) for term in inputs]
    if not _order_matters(len(terms), terms[0].dtype):
        return tf_hooks.stock_add_n(terms, name=name)
    total = functools.reduce(tf.add, terms)
    for term in terms:
        total.set_shape(term.shape)  # As with `AddN`, terms of unlike shapes are an error.
    return total
