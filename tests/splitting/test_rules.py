"""Each rule gives what its op gives on whole inputs, in the forward and the backward pass."""

import functools
import random

import numpy as np
import pytest
import tensorflow as tf

from official.splitting import plans
from tests.splitting.support import Split, all_ops, with_gradients

B = 7  # No other size is a multiple of it.
BOUNDS = [0, 3, 4, 7]
RNG = np.random.default_rng(0)


def fixed(*shape):
    return tf.constant(RNG.normal(size=shape), tf.float32)


def images(side=4, seed=0):
    return np.random.default_rng(seed).uniform(0.1, 0.9, [B, side, side, 3]).astype(np.float32)


def ids(x, count=3):
    return tf.cast(x[..., 0] * 100, tf.int32) % count


def volumes(x):
    return tf.stack([x, x * x], 1)


def matrices(x):
    rows = tf.reshape(x[:, :3, :3], [B, 3, 3, 3])
    return tf.matmul(rows, rows, transpose_b=True) + tf.eye(3)


def stop(function):
    return lambda x: function(tf.stop_gradient(x))


def in_a_loop(x):
    steps = tf.TensorArray(tf.float32, 0, dynamic_size=True).unstack(tf.transpose(x, [1, 0, 2, 3]))
    results = tf.TensorArray(tf.float32, tf.shape(x)[1])

    def body(step, state, results):
        state = tf.tanh(tf.reduce_mean(steps.read(step), 1) + state @ SQUARE)
        return step + 1, state, results.write(step, state)

    start = 0, tf.zeros([B, 3]), results
    return tf.while_loop(lambda step, *_: step < tf.shape(x)[1], body, start)[2].stack()


SQUARE, TABLE = tf.Variable(fixed(3, 3)), tf.Variable(fixed(5, 2))
KERNEL, VOLUME_KERNEL = tf.Variable(fixed(2, 2, 3, 2)), tf.Variable(fixed(1, 2, 2, 3, 2))
BIAS = tf.Variable(fixed(3))
WEIGHTS = [SQUARE, TABLE, KERNEL, VOLUME_KERNEL, BIAS]
UNARY = """
    abs acos asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp expm1 floor is_finite
    is_inf is_nan lgamma log log1p negative reciprocal rint round rsqrt sigmoid sign sin sinh
    softplus softsign sqrt square tan tanh
"""
BINARY = """
    add atan2 divide divide_no_nan equal floordiv floormod greater greater_equal less less_equal
    maximum minimum multiply multiply_no_nan not_equal pow squared_difference subtract xdivy
    xlog1py xlogy
"""
raw = tf.raw_ops

# None of these needs anything of the batch's size whole.
CASES = {
    "unary": lambda x: [getattr(tf.math, name)(x) for name in UNARY.split()] + [tf.acosh(x + 1)],
    "activations": lambda x: [
        f(x - 0.5) for f in (tf.nn.elu, tf.nn.selu, tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu)
    ],
    "binary": lambda x: [getattr(tf.math, name)(x, x[:, :1, :, :1] + 1) for name in BINARY.split()],
    "bits": lambda x: [
        getattr(raw, name)(x=ids(x, 9), y=2)
        for name in (
            "BitwiseAnd",
            "BitwiseOr",
            "BitwiseXor",
            "LeftShift",
            "RightShift",
            "Mod",
            "Div",
        )
    ],
    "logic": lambda x: [~(x > 0.5) | (x > 0.8) & (x < 0.85), tf.bitwise.invert(ids(x))],
    "others": lambda x: [
        raw.Add(x=x, y=BIAS),
        raw.Inv(x=x),
        tf.add_n([x, x * x, raw.OnesLike(x=x)]),
        raw.ZerosLike(x=x),
        raw.Snapshot(input=tf.stop_gradient(x)),
        raw.ClipByValue(t=tf.stop_gradient(x), clip_value_min=0.2, clip_value_max=0.5),
        raw.Bucketize(input=tf.stop_gradient(x), boundaries=[0.5]),
        tf.debugging.check_numerics(x, ""),
        tf.ensure_shape(x, [B, None, None, 3]),
    ],
    "a whole operand with rows": lambda x: x * tf.range(B, dtype=tf.float32)[:, None, None, None],
    "where": lambda x: [
        tf.where(x > 0.5, x, BIAS),
        raw.Select(condition=x[:, 0, 0, 0] > 0.5, x=x, y=-x),
    ],
    "reductions of rows": lambda x: [
        reduce(x, axis, keeps)
        for reduce in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)
        for axis, keeps in (([1, 2], False), (-1, True))
    ],
    "other reductions": stop(
        lambda x: [
            *(tf.reduce_all(x > 0.2, 1), tf.reduce_any(x > 0.8, 2), tf.reduce_prod(x, 3)),
            *(tf.argmax(x, 1), tf.argmin(x, -1), tf.math.top_k(x, 2).indices),
        ]
    ),
    "over the batch": lambda x: (
        x * tf.reduce_mean(x, [0, 1, 2]) / tf.reduce_sum(x) + tf.nn.l2_loss(x)
    ),
    "along axes": lambda x: [
        *(tf.cumsum(x, 1), tf.math.cumprod(x, 2), tf.math.cumulative_logsumexp(x, -1)),
        *(tf.reverse(x, [1]), tf.roll(x, 1, 2), tf.nn.softmax(x), tf.nn.log_softmax(x)),
        tf.reverse_sequence(x, ids(x[:, 0, 0]), seq_axis=1, batch_axis=0),
    ],
    "matrices": stop(
        lambda x: [
            f(matrices(x))
            for f in (
                tf.linalg.cholesky,
                tf.linalg.det,
                tf.linalg.diag_part,
                tf.linalg.inv,
                tf.linalg.slogdet,
                functools.partial(tf.linalg.band_part, num_lower=0, num_upper=1),
            )
        ]
    ),
    "products": lambda x: [
        x[:, 0, 0] @ SQUARE,
        x @ SQUARE,
        tf.matmul(x, x, transpose_a=True),
        tf.matmul(x[:, 0, 0], x[:, 1, 1], transpose_a=True),
        raw.BatchMatMul(x=x, y=x, adj_y=True),
        raw.BatchMatMulV3(x=x, y=x, Tout=tf.float32, adj_y=True),
        tf.einsum("bhwc,cd->dbh", x, SQUARE),
        tf.tensordot(x, SQUARE, 1),
    ],
    "random": lambda x: x * tf.random.stateless_uniform(tf.shape(x), [3, 4]),
    "convolutions": lambda x: [
        tf.nn.bias_add(x, BIAS),
        tf.nn.conv2d(x, KERNEL, 2, "SAME"),
        tf.nn.depthwise_conv2d(x, KERNEL, [1] * 4, "VALID"),
        tf.nn.conv3d(volumes(x), VOLUME_KERNEL, [1] * 5, "SAME"),
        tf.nn.convolution(x, KERNEL, padding="SAME", dilations=2),
        stop(lambda x: tf.nn.dilation2d(x, tf.ones([2, 2, 3]), [1] * 4, "SAME", "NHWC", [1] * 4))(
            x
        ),
    ],
    "pooling": lambda x: [
        *(pool(x, 2, 2, "SAME") for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)),
        *(pool(volumes(x), 2, 2, "SAME") for pool in (tf.nn.max_pool3d, tf.nn.avg_pool3d)),
        tf.nn.local_response_normalization(x),
    ],
    "resizing": lambda x: [
        *(
            tf.image.resize(x, [6, 5], way)
            for way in ("bilinear", "nearest", "bicubic", "lanczos3")
        ),
        raw.ResizeArea(images=tf.stop_gradient(x), size=[2, 2]),
        tf.nn.depth_to_space(tf.nn.space_to_depth(x[:, :4, :4], 2) * 2, 2),
    ],
    "images": stop(
        lambda x: [
            *(
                f(x, 0.3)
                for f in (tf.image.adjust_contrast, tf.image.adjust_hue, tf.image.adjust_saturation)
            ),
            tf.image.hsv_to_rgb(tf.image.rgb_to_hsv(x) / 2),
            tf.image.extract_patches(x, [1, 2, 2, 1], [1] * 4, [1] * 4, "SAME"),
            tf.extract_volume_patches(volumes(x), [1] * 5, [1] * 5, "SAME"),
            *(
                raw.ImageProjectiveTransformV3(
                    images=x,
                    transforms=each,
                    output_shape=[4, 4],
                    fill_value=0,
                    interpolation="BILINEAR",
                )
                for each in (tf.pad(x[:, 0, 0], [[0, 0], [0, 5]]), [[1, 0, 1, 0, 1, 0, 0, 0.0]])
            ),
        ]
    ),
    "losses": lambda x: [
        tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(ids(x), 3), x),
        tf.nn.sparse_softmax_cross_entropy_with_logits(ids(x), x),
        tf.math.in_top_k(ids(x[:, 0, 0]), x[:, 1, 1], 2),
    ],
    "reshaping": lambda x: [
        tf.reshape(x, [-1, 3]),
        tf.reshape(x, [B, -1]),
        tf.reshape(x, [1, -1]),
        tf.squeeze(tf.expand_dims(x, 0) * 2, 0),
        tf.transpose(tf.transpose(x, [3, 0, 1, 2]) ** 2, [1, 0, 2, 3]),
    ],
    "repeating": lambda x: [
        tf.tile(x, [1, 2, 1, 1]),
        x + tf.broadcast_to(x[:, :1], tf.shape(x)) * tf.fill(tf.shape(x), BIAS[0]),
        *(tf.pad(x, [[0, 0], [1, 0], [0, 1], [0, 0]], mode) for mode in ("CONSTANT", "REFLECT")),
        tf.pad(x, [[0, 0], [1, 0], [0, 1], [0, 0]], constant_values=2),
    ],
    "joining": lambda x: [
        tf.concat([x, x * x], -1),
        tf.stack(tf.unstack(x, axis=3)[::-1], 1),
        tf.split(x, 3, 3)[1],
        tf.split(x, [1, 2], 3)[1],
    ],
    "slicing": lambda x: [
        x[:, 1:, None, ::2],
        x[..., 0],
        tf.slice(x, [0, 1, 0, 0], [-1, 1, -1, -1]),
    ],
    "looking up": lambda x: [
        tf.gather(TABLE, ids(x)),
        tf.gather(TABLE * 2, ids(x)),
        tf.gather_nd(TABLE * 2, ids(x)[..., None]),
        tf.gather(tf.stop_gradient(x), ids(x), batch_dims=3),
        tf.math.unsorted_segment_sum(x, ids(x), 3),
        tf.scatter_nd(ids(x)[..., None], x, [3, 3]),
    ],
    "a loop": in_a_loop,
    "a branch": lambda x: tf.cond(BIAS[0] > -9, lambda: tf.tanh(x @ SQUARE) * x, lambda: x),
    "rare gradients": stop(
        lambda x: [
            raw.EluGrad(gradients=x, outputs=x - 0.5),
            raw.SeluGrad(gradients=x, outputs=x - 0.5),
            raw.MaxPoolGradGrad(
                orig_input=x, orig_output=x, grad=x, ksize=[1] * 4, strides=[1] * 4, padding="SAME"
            ),
            raw.TensorListStack(
                input_handle=raw.TensorListResize(
                    input_handle=raw.TensorListFromTensor(tensor=x[None], element_shape=x.shape),
                    size=2,
                ),
                element_shape=x.shape,
                element_dtype=tf.float32,
            )[1],
        ]
    ),
    "an assertion": lambda x: (tf.Assert(BIAS[0] > -9, [x]), x)[1],
    "batch norm": lambda x: tf.compat.v1.nn.fused_batch_norm(x + 10, BIAS, BIAS * 2)[0],
}


def two_batches(x):
    both = tf.concat([x, x * x], 0) @ SQUARE
    first, second = tf.split(both, 2)
    return [first * second, both[:B] - both[B:] ** 2]


# Where lengths vary, these may gather. Their checksums would, so they return rows.
IN_BLOCKS = {
    "two batches": two_batches,
    "a repeated batch": lambda x: tf.reshape(
        tf.tile(tf.stop_gradient(x), [2, 1, 1, 1]), [2, B, -1]
    )[1],
    "time first": lambda x: tf.transpose(
        tf.reshape(tf.reshape(tf.transpose(x, [1, 0, 2, 3]), [-1, 3]) @ SQUARE, [-1, B, 12]),
        [1, 0, 2],
    ),
}

# These mix the rows.
GATHERING = {
    "roll": lambda x: x * tf.roll(x, 1, 0),
    "half of the batch": lambda x: x[:3] * x[4:],
    "all pairs": lambda x: tf.matmul(x[:, 0, 0], x[:, 1, 1], transpose_b=True),
    "maximum": lambda x: x / tf.reduce_max(x),
    "mask": lambda x: tf.boolean_mask(x[..., 0], x[..., 1] > 0.5) * 2,
    "reshape": lambda x: tf.reshape(x, [3, -1]) * tf.range(3.0)[:, None],
    "each example in turn": lambda x: tf.map_fn(lambda one: one @ SQUARE, x),
    "a sum in a loop": lambda x: tf.while_loop(
        lambda n, _: n < 2, lambda n, y: (n + 1, y * y / tf.reduce_mean(y)), (0, x)
    )[1],
    "a loop that grows": stop(
        lambda x: tf.while_loop(
            lambda y: tf.shape(y)[0] < 3 * B,
            lambda y: [tf.concat([y, x], 0)],
            [x],
            [tf.TensorShape([None, 4, 4, 3])],
        )[0]
    ),
    "text": lambda x: tf.strings.length(tf.strings.as_string(ids(x, 20))),
    "complex numbers": stop(lambda x: tf.abs(tf.signal.rfft(x))),
}


@functools.cache
def split(name, varying):
    function = (CASES | IN_BLOCKS | GATHERING)[name]
    return Split(with_gradients(function, WEIGHTS), [images()], BOUNDS, varying)


@pytest.mark.parametrize("name", [*CASES, *IN_BLOCKS])
def test_an_op_with_a_rule_runs_on_its_shard(name):
    split(name, False).assert_as_whole([images()])
    assert split(name, False).counts.repeated_multiplications == 0
    assert split(name, False).counts.largest_sent <= 24


@pytest.mark.parametrize("name", GATHERING)
def test_an_op_that_mixes_rows_gets_them_all(name):
    split(name, False).assert_as_whole([images()])


@pytest.mark.parametrize(
    "name",
    [
        "over the batch",
        "products",
        "random",
        "reshaping",
        "repeating",
        "slicing",
        "a loop",
        "looking up",
        "batch norm",
        "two batches",
        "roll",
    ],
)
def test_one_program_serves_other_lengths(name):
    for side in (4, 2, B):
        split(name, True).assert_as_whole([images(side)])


def tokens(x):
    return tf.reshape(x, [-1, 3])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (
            tf.tile(x[:, 0, 0], [tf.shape(x)[1], 1]) * tokens(tf.transpose(x[:, :, 0], [1, 0, 2]))
        ),
        lambda x: tokens(x)[: B * 16],
        lambda x: tf.slice(tokens(x), [0, 0], [B * 16, 3]),
        lambda x: tf.pad(tokens(x), [[0, -tf.size(x) // 3 % 8], [0, 0]], constant_values=1),
    ],
)
def test_what_holds_at_the_examples_length_alone_is_not_taken_for_granted(function):
    program = Split(with_gradients(function), [images()], BOUNDS, varying=True)
    for side in (4, 5):
        program.assert_as_whole([images(side)])


def test_shards_that_recompute_keep_nothing_across_an_all_reduce():
    def kept(**tuning):
        function = with_gradients(lambda x: (y := tf.tanh(x @ SQUARE)) / tf.reduce_sum(y), WEIGHTS)
        program = Split(function, [images()], BOUNDS, **tuning)
        program.assert_as_whole([images()])
        stages = [stage for stage in program.program.stages if stage.on_shards]
        return sum(len(stage.outputs) - len(stage.messages) for stage in stages)

    assert kept(recomputes=True) == 0 < kept()


def test_xla_changes_no_random_numbers():
    def noisy(x):
        shape = tf.shape(x)
        return x * tf.random.stateless_normal(shape, [1, 2]) + tf.random.stateless_uniform(
            shape, [3, 4]
        )

    program = Split(with_gradients(noisy), [images()], BOUNDS, compiles=True)
    assert any(stage.is_compiled for stage in program.program.stages)
    program.assert_as_whole([images()])


def test_every_rule_is_tried():
    tried = {op.type for name in CASES | IN_BLOCKS for op in all_ops(split(name, False).graph)}
    assert sorted(plans.RULES.keys() - tried) == []


def test_a_reshape_that_turns_out_to_mix_rows_fails_and_gives_no_wrong_result():
    def in_sixes(x):
        return tf.reshape(x, [-1, 6]) * tf.range(6.0)

    program = Split(with_gradients(in_sixes), [images()], BOUNDS, varying=True)
    program.assert_as_whole([images(2)])
    with pytest.raises(tf.errors.InvalidArgumentError):
        program([images(3)])


STEPS = [
    lambda x, y: x * y,
    lambda x, y: tf.tanh(x @ SQUARE) + y,
    lambda x, y: x - tf.reduce_mean(y, 0),
    lambda x, y: x / (1 + tf.reduce_sum(y * y, [0, 3], keepdims=True)),
    lambda x, y: tf.nn.softmax(x, 1) + tf.nn.softmax(y, 0),
    lambda x, y: tf.roll(x, 2, 0) + y,
    lambda x, y: tf.concat([x, y], 0)[B:] + tf.concat([y, x], 0)[1 : B + 1],
    lambda x, y: tf.transpose(tf.transpose(x, [2, 1, 0, 3]) * 2, [2, 0, 1, 3]),
    lambda x, y: tf.reshape(tf.cumsum(tf.reshape(x, [-1, 3]), 1), tf.shape(y)),
    lambda x, y: tf.nn.experimental.stateless_dropout(x, 0.3, [5, 6]),
    lambda x, y: tf.where(x > y, x, tf.reduce_max(y, [0, 1, 2])),
    lambda x, y: tf.einsum("ahwc,ab->bhwc", x, tf.einsum("ahwc,bhwc->ab", x, y) / 50),
    lambda x, y: tf.cond(tf.reduce_sum(y) > 0, lambda: x * y, lambda: x - y),
    lambda x, y: tf.compat.v1.nn.fused_batch_norm(x, BIAS, BIAS)[0],
    lambda x, y: x + tf.transpose(in_a_loop(y), [1, 0, 2])[:, :, None],
]


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs(seed):
    rng = random.Random(seed)
    steps = [(rng.choice(STEPS), rng.randint(0, n), rng.randint(0, n)) for n in range(5)]

    def function(x):
        values = [x]
        for step, first, second in steps:
            values.append(step(values[first], values[second]))
        return values[-3:]

    bounds = [0, *sorted(rng.sample(range(1, B), rng.randint(1, 3))), B]
    switches = {
        name: rng.random() < 0.5 for name in ("varying", "ordered", "recomputes", "inlines")
    }
    program = Split(with_gradients(function, WEIGHTS), [images()], bounds, **switches)
    for side in (4, 5, 2) if switches["varying"] else (4,):
        program.assert_as_whole([images(side, seed)], 1e-3)
