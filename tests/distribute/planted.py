"""A small deterministic run whose collectives have the fault that FAULT names, if any."""

import os

from official.command import cli
from tests.support.toy import ToySettings


def load_task():
    import numpy as np
    import tensorflow as tf
    from tensorflow.python.distribute import cross_device_utils
    from tensorflow.python.ops import collective_ops

    from official.distribute.process_group import ProcessGroup
    from official.internals import strategy_hooks
    from tests.support.toy import regression, source, toy

    all_reduce, gather = tf.distribute.ReplicaContext.all_reduce, ProcessGroup.gather_bytes

    def without_the_last(replica, op, value):
        counts = replica.replica_id_in_sync_group < replica.num_replicas_in_sync - 1
        return all_reduce(replica, op, value * tf.cast(counts, value.dtype))

    match os.environ.get("FAULT"):
        case "all-to-all":
            strategy_hooks.all_to_all_between_workers = lambda replica, rows: rows
        case "NCCL's all-to-all":  # These two are for mock GPUs.
            all_to_all = collective_ops.all_to_all_v2
            collective_ops.all_to_all_v2 = lambda rows, **options: all_to_all(
                rows, **options | {"communication_hint": "nccl"}
            )
        case "no ordering":
            cross_device_utils.CollectiveReplicaLauncher._get_ordering_token = lambda _: None
        case "all-reduce":
            tf.distribute.ReplicaContext.all_reduce = without_the_last
        case "gather":
            ProcessGroup.gather_bytes = lambda group, content: gather(group, content)[::-1]
    return toy(regression, source(x=np.random.default_rng(0).lognormal(0, 3, 64)))[1]


if __name__ == "__main__":
    cli.main(ToySettings, load_task)
