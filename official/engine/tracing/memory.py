"""Refuses a micro-batch that cannot fit the host's memory. A CPU's kernels would crash on it."""

import contextlib
import math
import resource
from pathlib import Path

import psutil
import tensorflow as tf

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_fits(loss: tf.Tensor, examples: int) -> None:
    """Raises as a device does if the gradient of `loss` over `examples` surely cannot fit."""
    needed, limit = examples * bytes_kept(loss), host_limit()
    if needed > limit:
        raise tf.errors.ResourceExhaustedError(None, None, f"Out of memory: {needed} > {limit}")


def bytes_kept(loss: tf.Tensor) -> int:
    """A lower bound for one example: each convolution's input stays until its gradient is taken."""
    ops = loss.graph.get_operations()
    forward = set(ops[: ops.index(loss.op)])  # What is computed again later is not kept.
    inputs = (_owner(op.inputs[0]) for op in ops if "BackpropFilter" in op.type)
    kept = {tensor.name: tensor for tensor in inputs if tensor.op in forward}
    return sum(
        math.prod(tensor.shape[1:]) * tensor.dtype.size
        for tensor in kept.values()
        if tensor.shape[1:].is_fully_defined() and tensor.shape[0] is None
    )


def _owner(tensor: tf.Tensor) -> tf.Tensor:
    """The first tensor that has the same memory."""
    while tensor.op.type in ("ExpandDims", "Identity", "Reshape", "Squeeze"):
        tensor = tensor.op.inputs[0]
    return tensor


def host_limit() -> int:
    swap = psutil.swap_memory().total
    limits = [psutil.virtual_memory().total + swap, resource.getrlimit(resource.RLIMIT_AS)[0]]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(_CONTAINER_LIMIT.read_text()) + swap)
    return int(min(limit for limit in limits if limit > 0))
