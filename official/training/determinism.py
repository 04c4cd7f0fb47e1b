"""Makes TensorFlow's results independent of timing, which `enable_op_determinism` does not.

TensorFlow's `AddN` starts with the first input whose buffer it may reuse, on CPUs and GPUs alike.
Whether it may depends on which other ops have finished with that buffer, so the rounding of a sum
of three or more floats changes from run to run. Such sums have three origins: `tf.add_n`, the
gradient of a tensor with several consumers, and Grappler, which turns `a + b + c` into one.
"""

import functools
from collections.abc import Sequence

import tensorflow as tf

from official import internals


def enable() -> None:
    """Call it before TensorFlow's first op: `tf.data` keeps the options that it started with."""
    tf.config.experimental.enable_op_determinism()
    tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    internals.replace_add_n(_add_in_order)


def _add_in_order(inputs: Sequence[tf.Tensor], name: str | None = None) -> tf.Tensor:
    terms = [tf.convert_to_tensor(term) for term in inputs]
    rounds = terms[0].dtype.is_floating or terms[0].dtype.is_complex
    if len(terms) <= 2 or not rounds:
        return internals.stock_add_n(terms, name=name)
    total = functools.reduce(tf.add, terms)
    for term in terms:
        total.set_shape(term.shape)  # As with `AddN`, terms of unlike shapes are an error.
    return total
