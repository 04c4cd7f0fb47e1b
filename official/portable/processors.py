"""Makes TensorFlow round alike on every x86-64 processor with AVX2 and FMA.

Processors differ in three ways that reach the bits:

- The instruction set decides which kernels oneDNN takes, and so the order of their sums.
- The sizes of the caches decide where those kernels cut long sums.
- The instructions for 1/x and 1/sqrt(x) only approximate, and each vendor has its own tables.
"""

import contextlib

import tensorflow as tf

from official.errors import UserError
from official.internals import onednn_hooks, tf_hooks


def enable() -> None:
    """Call it before TensorFlow's first op, in the environment of `official.command.process`."""
    if not onednn_hooks.runs_on_avx2():
        raise UserError(
            "--portable must hold oneDNN to AVX2. Either this processor lacks AVX2, or the "
            "program has used TensorFlow before the run.",
            advice="Give --noportable.",
        )
    onednn_hooks.forget_caches_and_cores()
    tracing()
    # This pass would turn a division of a constant, or by one, into an approximation again.
    tf.config.optimizer.set_experimental_options({"constant_folding": False})


def tracing() -> contextlib.ExitStack:
    """Until the result is closed, graphs get ops that do not approximate."""
    return tf_hooks.replacing_math(rsqrt=_rsqrt, reciprocal=_reciprocal, erfc=_erfc)


def _rsqrt(x: tf.Tensor, name: str | None = None) -> tf.Tensor:
    return _reciprocal(tf.sqrt(x), name)


def _erfc(x: tf.Tensor, name: str | None = None) -> tf.Tensor:
    """GELU has it. Its kernel takes 1/x, which has no approximating instruction in float64."""
    x = tf.convert_to_tensor(x)
    return tf.cast(tf_hooks.stock_erfc(tf.cast(x, tf.float64)), x.dtype, name)


def _reciprocal(x: tf.Tensor, name: str | None = None) -> tf.Tensor:
    x = tf.convert_to_tensor(x)
    return tf.raw_ops.RealDiv(x=tf.constant(1, x.dtype), y=x, name=name)
