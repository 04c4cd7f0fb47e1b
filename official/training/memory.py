"""Refuses a micro-batch that cannot fit the host's memory. A CPU's kernels would crash on it."""

import contextlib
import math
import resource
from pathlib import Path

import psutil
import tensorflow as tf

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_fits(graph: tf.Graph, examples: int) -> None:
    """Raises as a device does if a forward and backward pass over `examples` surely cannot fit."""
    needed, limit = examples * bytes_kept(graph), host_limit()
    if needed > limit:
        raise tf.errors.ResourceExhaustedError(None, None, f"Out of memory: {needed} > {limit}")


def bytes_kept(graph: tf.Graph) -> int:
    """A lower bound for one example: each convolution's input stays until its gradient is taken."""
    gradients = [op for op in graph.get_operations() if op.type.endswith("BackpropFilter")]
    inputs = {op.inputs[0].name: op.inputs[0] for op in gradients}.values()
    return sum(
        math.prod(tensor.shape[1:]) * tensor.dtype.size
        for tensor in inputs
        if tensor.shape[1:].is_fully_defined() and tensor.shape[0] is None
    )


def host_limit() -> int:
    swap = psutil.swap_memory().total
    limits = [psutil.virtual_memory().total + swap, resource.getrlimit(resource.RLIMIT_AS)[0]]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(_CONTAINER_LIMIT.read_text()) + swap)
    return int(min(limit for limit in limits if limit > 0))
