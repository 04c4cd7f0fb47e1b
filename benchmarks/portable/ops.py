"""`python -m benchmarks.portable.ops OUT.json` hashes each op that is claimed to be portable.

Each case runs in a graph, with its gradients, in a process that is set up as under --portable.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from official import files
from official.command import process

os.environ.update(process.PORTABLE, TF_CPP_MIN_LOG_LEVEL="3", CUDA_VISIBLE_DEVICES="")

import tensorflow as tf

from official.engine.tracing import graphs
from official.internals import graph_hooks
from official.portable import determinism, portable_ops, processors

Case = tuple[str, Callable[..., tf.Tensor], list[np.ndarray]]  # A name, a function, its inputs.
_random = np.random.RandomState(0)


def noise(*shape: int) -> np.ndarray:
    """Floats between -1 and 1, made without any function that rounds."""
    return (_random.randint(-(2**20), 2**20, shape) / 2**20).astype(np.float32)


def products() -> Iterator[Case]:
    # The side, the channels in and out, the kernel's side and the stride. Long sums meet blocking.
    layers = [(16, 3, 16, 3, 1), (16, 16, 32, 3, 2), (7, 512, 64, 3, 1), (7, 2048, 64, 1, 1)]
    for side, channels, filters, size, stride in layers:
        inputs = [noise(2, side, side, channels), noise(size, size, channels, filters)]

        def conv2d(x: tf.Tensor, kernel: tf.Tensor, stride: int = stride) -> tf.Tensor:
            return tf.nn.conv2d(x, kernel, stride, "SAME")

        def conv3d(x: tf.Tensor, kernel: tf.Tensor, stride: int = stride) -> tf.Tensor:
            return tf.nn.conv3d(x[:, None], kernel[None], [1, 1, stride, stride, 1], "SAME")

        yield f"conv2d of {channels}", conv2d, inputs
        yield f"conv3d of {channels}", conv3d, inputs
    yield (
        "depthwise",
        lambda x, kernel: tf.nn.depthwise_conv2d(x, kernel, [1, 1, 1, 1], "SAME"),
        [noise(2, 14, 14, 96), noise(3, 3, 96, 1)],
    )
    yield "long matmul", tf.matmul, [noise(16, 9000), noise(9000, 128)]
    yield "matmul of a row", tf.matmul, [noise(1, 9000), noise(9000, 10)]
    yield "batch matmul", tf.matmul, [noise(4, 40, 3000), noise(4, 3000, 32)]
    yield (
        "einsum",
        lambda a, b: tf.einsum("bqd,dhk->bqhk", a, b),
        [noise(2, 9, 3000), noise(3000, 4, 8)],
    )


def sums() -> Iterator[Case]:
    images, rows = noise(4, 16, 16, 35), noise(64, 1003)
    segments = _random.randint(0, 5, 64)
    for training in (True, False):

        def batch_norm(x: tf.Tensor, scale: tf.Tensor, training: bool = training) -> tf.Tensor:
            moments = [] if training else [tf.stop_gradient(scale), tf.stop_gradient(scale * scale)]
            return tf.compat.v1.nn.fused_batch_norm(
                x, scale, scale, *moments, is_training=training
            )[0]

        yield f"batch norm, training={training}", batch_norm, [images, noise(35)]
    yield "bias", tf.nn.bias_add, [images, noise(35)]
    yield "average pool", lambda x: tf.nn.avg_pool2d(x, 3, 2, "SAME"), [images]
    yield "max pool", lambda x: tf.nn.max_pool2d(x, 3, 2, "SAME"), [images]
    yield "mean", lambda x: tf.reduce_mean(x, [1, 2]), [images]
    yield "sums", lambda x: tf.reduce_sum(x, 0) + tf.reduce_sum(x, 1)[:, None], [rows]
    yield "product", lambda x: tf.reduce_prod(1 + x / 8, 0), [rows]
    yield "cumsum", lambda x: tf.cumsum(x, 1), [rows]
    yield "l2_loss", tf.nn.l2_loss, [rows]
    yield "segments", lambda x: tf.math.unsorted_segment_sum(x, segments, 5), [rows]
    yield "scatter", lambda x: tf.scatter_nd(segments[:, None], x, [5, 1003]), [rows]
    yield "range", lambda: tf.range(0.1, 70.0, 0.07), []


def functions() -> Iterator[Case]:
    rows = 4 * noise(16, 1003)
    positive = np.abs(rows) + np.float32(0.01)
    labels = _random.randint(0, 1003, 16)
    for name in ("cos", "erf", "erfc", "exp", "expm1", "sigmoid", "sin", "softplus", "tanh"):
        yield name, getattr(tf.math, name), [rows]
    for name in ("elu", "gelu", "leaky_relu", "log_softmax", "softmax"):
        yield name, getattr(tf.nn, name), [rows]
    for name in ("log", "log1p", "reciprocal", "rsqrt", "sqrt"):
        yield name, getattr(tf.math, name), [positive]
    yield "pow", tf.pow, [positive, rows]
    yield "squared difference", tf.math.squared_difference, [positive, rows]
    yield "divisions", lambda x: 1 / x + x / positive[0] + x / tf.sqrt(x), [positive]
    yield "cross-entropy", tf.nn.softmax_cross_entropy_with_logits, [positive, rows]
    yield "sparse", lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x), [rows]
    yield "normal", lambda: tf.random.stateless_normal([5003], [1, 2]), []
    yield "truncated normal", lambda: tf.random.stateless_truncated_normal([5003], [1, 2]), []


def images() -> Iterator[Case]:
    pixels = noise(1, 77, 63, 3)
    for method in ("bilinear", "bicubic", "nearest"):
        yield method, lambda x, method=method: tf.image.resize(x, [90, 40], method), [pixels]
    yield "antialias", lambda: tf.image.resize(pixels, [40, 40], antialias=True), []
    warp = {"transforms": [[0.9, 0.1, 2, -0.1, 1.1, 3, 0.001, 0]], "output_shape": [60, 60]}
    warp |= {"fill_value": 0.0, "interpolation": "BILINEAR"}
    yield "warp", lambda: tf.raw_ops.ImageProjectiveTransformV3(images=pixels, **warp), []
    jpeg = tf.io.encode_jpeg(_random.randint(0, 256, (77, 63, 3), np.uint8))
    yield "jpeg", lambda: tf.io.decode_jpeg(jpeg, ratio=2), []
    yield "jpeg crop", lambda: tf.io.decode_and_crop_jpeg(jpeg, [5, 7, 40, 40]), []


def updates() -> Iterator[Case]:
    weights, first, second = (tf.Variable(np.abs(noise(5003))) for _ in range(3))
    shared = {"var": weights.handle, "lr": 0.1, "grad": noise(5003)}

    def update() -> tf.Tensor:
        betas = {"beta1": 0.9, "beta2": 0.999, "beta1_power": 0.81, "beta2_power": 0.998}
        tf.raw_ops.ResourceApplyAdam(
            m=first.handle, v=second.handle, epsilon=1e-7, **betas, **shared
        )
        tf.raw_ops.ResourceApplyKerasMomentum(accum=first.handle, momentum=0.9, **shared)
        return weights.read_value()

    yield "Adam and momentum", update, []


def compute(function: Callable[..., tf.Tensor], inputs: list[np.ndarray]) -> tuple[str, set[str]]:
    """Returns a digest of the result and its gradients, and the ops that were used."""

    def with_gradients(*tensors: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            result = function(*tensors)
        gradients = tape.gradient(result, list(tensors), output_gradients=result) if tensors else []
        return [result, *(gradient for gradient in gradients if gradient is not None)]

    tensors = list(map(tf.constant, inputs))
    traced: Any = graphs.trace(with_gradients, *map(tf.TensorSpec.from_tensor, tensors))
    content = b"".join(result.numpy().tobytes() for result in traced(*tensors))
    return hashlib.sha256(content).hexdigest()[:16], {
        n.op for n in graph_hooks.all_nodes(traced.graph)
    }


def main() -> None:
    determinism.enable()
    processors.enable()
    digests, untried = {}, set(portable_ops.COMPARED)
    for group in (products, sums, functions, images, updates):
        for name, function, inputs in group():
            digests[name], ops = compute(function, inputs)
            untried -= ops
    if untried:
        sys.exit(f"No case has these ops: {', '.join(sorted(untried))}.")
    files.write_json(Path(sys.argv[1]), digests)


if __name__ == "__main__":
    main()
