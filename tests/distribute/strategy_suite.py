"""What people do with a strategy in their own loops: `python -m … STRATEGY FOLDER` on two workers.

Each case returns what this worker saw, and says what that must be: one value, or one a rank.
"""

import json
import os
import sys
import traceback
from pathlib import Path

from official.distribute import launcher
from official.distribute.cluster import LAUNCHER_VARIABLE
from official.distribute.layout import Layout

if __name__ == "__main__" and LAUNCHER_VARIABLE not in os.environ:
    workers = Layout(sys.argv[1], 0, workers_to_start=2)
    sys.exit(launcher.launch([sys.executable, *sys.orig_argv[1:]], workers, timeout=120))

import keras
import numpy as np
import tensorflow as tf

from official.errors import UserError
from official.utils.misc.distribution_utils import get_distribution_strategy

CASES = {}
MODES = {"eager": lambda f: f, "graph": tf.function}


def case(*expected):
    def register(function):
        for mode, wrap in MODES.items():
            CASES[f"{function.__name__}-{mode}"] = function, wrap, (expected * 2)[:2]

    return register


def replica():
    return tf.distribute.get_replica_context()


def one_or_two():
    return tf.cast(replica().replica_id_in_sync_group + 1, tf.float32)


def rank(strategy):
    value = strategy.experimental_distribute_values_from_function(
        lambda context: context.replica_id_in_sync_group
    )
    return strategy.experimental_local_results(value)[0]


@case([2, 1.0], [2, 2.0])
def replicas(strategy, wrap):
    return strategy.num_replicas_in_sync, wrap(lambda: strategy.run(one_or_two))()


@case([[1.0, 1.0], 7, True])
def variables_start_as_rank_0_has_them(strategy, wrap):
    index = rank(strategy)
    with strategy.scope():
        variables = [tf.Variable(v) for v in ([index + 1.0] * 2, np.int64(index + 7), index == 0)]
    return wrap(lambda: strategy.run(lambda: [tf.identity(v) for v in variables]))()


@case([3.0, 1.5, [3.0, 6.0], 9.0, 2.25, 3])
def reduce(strategy, wrap):
    def both():
        scalar, rows = strategy.run(lambda: (one_or_two(), one_or_two() * [1.0, 2.0]))
        whole = strategy.run(lambda: tf.cast(one_or_two(), tf.int64))
        return [
            *(strategy.reduce(op, scalar, None) for op in ("SUM", "MEAN")),
            strategy.reduce("SUM", rows, None),
            *(strategy.reduce(op, rows, 0) for op in ("SUM", "MEAN")),
            strategy.reduce("SUM", whole, None),
        ]

    return wrap(both)()


@case([[[1.0], [2.0], [2.0]], [[1.0, 2.0, 2.0]], [1.0, 2.0]])
def gather_uneven_parts(strategy, wrap):
    def part():
        return tf.fill([tf.cast(one_or_two(), tf.int32), 1], one_or_two())

    def gathered():
        return (
            strategy.gather(strategy.run(part), 0),
            strategy.gather(strategy.run(lambda: tf.transpose(part())), 1),
            strategy.run(lambda: replica().all_gather(one_or_two()[None], 0)),
        )

    return wrap(gathered)()


@case([{"a": 3.0, "b": 20.0}, 3.0])
def all_reduce_and_its_gradient(strategy, wrap):
    def step():
        x = one_or_two()
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = replica().all_reduce("SUM", x) * one_or_two()
        return replica().all_reduce("SUM", {"a": x, "b": tf.constant(10.0)}), tape.gradient(y, x)

    return wrap(lambda: strategy.run(step))()


@case(3.0 * sum(range(20)))
def steps_in_a_loop(strategy, wrap):
    def steps():
        total = 0.0
        for count in tf.range(20.0):
            total += strategy.reduce(
                "SUM", strategy.run(lambda n: n * one_or_two(), (count,)), None
            )
        return total

    return wrap(steps)()


@case(3.0, 0.0)
def a_sum_that_only_one_rank_uses(strategy, wrap):
    def step():
        total = strategy.reduce("SUM", strategy.run(one_or_two), None)
        return tf.constant(0.0) if rank(strategy) else total

    return wrap(step)()


@case([[0, 1], [4, 5], [8]], [[2, 3], [6, 7], []])
def dataset_with_a_short_last_batch(strategy, wrap):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    dataset = tf.data.Dataset.range(9).batch(4).with_options(options)
    step = wrap(lambda batch: strategy.run(tf.identity, (batch,)))
    return [step(batch) for batch in strategy.experimental_distribute_dataset(dataset)]


@case([2.0, 8.0, 4.0])
def datasets_of_unlike_lengths(strategy, wrap):
    """Rank 0 has 0, 2 and 4, and rank 1 has 1 and 3, which it doubles."""

    def shard(context):
        ours = tf.data.Dataset.range(5).shard(
            context.num_input_pipelines, context.input_pipeline_id
        )
        return ours.batch(context.get_per_replica_batch_size(2))

    def step(batch):
        sums = strategy.run(
            lambda x: tf.cast(tf.reduce_sum(x), tf.float32) * one_or_two(), (batch,)
        )
        return strategy.reduce("SUM", sums, None)

    step = wrap(step)
    return [step(batch) for batch in strategy.distribute_datasets_from_function(shard)]


@case([13.0, 11.5, 11.0], [13.0, 11.5, 12.0])
def variable_aggregation(strategy, wrap):
    """To TensorFlow, the first replica is each worker's own first."""
    kinds = [tf.VariableAggregation[name] for name in ("SUM", "MEAN", "ONLY_FIRST_REPLICA")]
    with strategy.scope():
        variables = [tf.Variable(10.0, aggregation=kind) for kind in kinds]
    wrap(lambda: strategy.run(lambda: [v.assign_add(one_or_two()) for v in variables]))()
    return [tf.identity(v) for v in variables]


@case([1.0, 3.0, 1.5], [2.0, 3.0, 1.5])
def sync_on_read(strategy, wrap):
    on_read = {"synchronization": tf.VariableSynchronization.ON_READ}
    with strategy.scope():
        total = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM, **on_read)
        mean = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN, **on_read)
    wrap(lambda: strategy.run(lambda: [v.assign_add(one_or_two()) for v in (total, mean)]))()
    own = strategy.run(lambda: tf.identity(total))
    return own, *wrap(lambda: (total.read_value(), mean.read_value()))()


@case([1.75, 0.0])
def keras_metrics(strategy, wrap):
    """Rank 0 gives one 1, and rank 1 three 2s."""
    with strategy.scope():
        mean = keras.metrics.Mean()

    def step():
        mean.update_state(tf.fill([2 * tf.cast(one_or_two(), tf.int32) - 1], one_or_two()))

    wrap(lambda: strategy.run(step))()
    result = mean.result()
    mean.reset_state()
    return result, mean.result()


@case([[-7.5]])
def keras_optimizer(strategy, wrap):
    """The summed gradient is 3, so the steps are 3 and 3 + 1.5."""
    with strategy.scope():
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        layer.build([1, 1])
        optimizer = keras.optimizers.SGD(1.0, momentum=0.5)
        optimizer.build(layer.weights)
    step = descend(strategy, wrap, layer, optimizer, lambda: one_or_two()[None, None])
    step(), step()
    return layer.kernel.numpy()


@case([[-2.0], [-1.0], [-1.0], [0.0]])
def sparse_gradients(strategy, wrap):
    """Rank 0 looks up the rows 0 and 1, and rank 1 the rows 0 and 2."""
    with strategy.scope():
        layer = keras.layers.Embedding(4, 1, embeddings_initializer="zeros")
        layer.build([2])
        optimizer = keras.optimizers.SGD(1.0)
        optimizer.build(layer.weights)
    descend(strategy, wrap, layer, optimizer, lambda: tf.cast(one_or_two() * [0, 1], tf.int32))()
    return layer.embeddings.numpy()


def descend(strategy, wrap, layer, optimizer, inputs):
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(inputs()))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    return wrap(lambda: strategy.run(step))


@case([[5.0, 3.0], [5.0, 3.0]])
def checkpoints(strategy, wrap):
    """Restored under the strategy, and with none."""

    def make(value):
        summed = {"aggregation": tf.VariableAggregation.SUM}
        on_read = {"synchronization": tf.VariableSynchronization.ON_READ}
        return [tf.Variable(value), tf.Variable(0.0, **summed, **on_read)]

    with strategy.scope():
        saved, restored = make(5.0), make(0.0)
    wrap(lambda: strategy.run(lambda: saved[1].assign_add(one_or_two())))()
    path = tf.train.Checkpoint(all=saved).save(f"{sys.argv[2]}/{rank(strategy)}/checkpoint")
    plain = make(0.0)
    for variables in (restored, plain):
        tf.train.Checkpoint(all=variables).restore(path).assert_consumed()
    return [[v.read_value() for v in variables] for variables in (restored, plain)]


def fit(strategy):
    with strategy.scope():
        model = keras.Sequential(
            [keras.Input([1]), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        )
        model.compile("sgd", "mse")
    try:
        model.fit(np.ones([4, 1]), np.ones([4, 1]), verbose=0)
    except UserError as error:
        return str(error)


def main():
    launcher.follow_launcher()
    strategy, seen = get_distribution_strategy(sys.argv[1], 0), {}
    for name, (function, wrap, _) in CASES.items():
        try:
            result = function(strategy, wrap)
            seen[name] = tf.nest.map_structure(lambda x: np.asarray(x).tolist(), result)
        except Exception:
            seen[name] = traceback.format_exc()
        print(name, seen[name], flush=True)
    if sys.argv[1] == "horovod":
        seen["fit"] = fit(strategy)
    Path(sys.argv[2], f"{rank(strategy)}.json").write_text(json.dumps(seen))
    strategy.reduce("SUM", strategy.run(one_or_two), None)  # None leaves while it is needed.


if __name__ == "__main__":
    main()
