"""Which all-reduce is chosen. CPU devices stand in for the cards."""

import functools
import json

import pytest
import tensorflow as tf

from official.distribute import all_reduce
from official.distribute.all_reduce import Equipment
from official.errors import UserError
from tests.support import processes
from tests.support.processes import PYTHON, Process


def gpus(count):
    return Equipment([f"card {index}" for index in range(count)])


@pytest.mark.parametrize("count", range(2, 17))
def test_tensorflows_hierarchical_copy_never_gets_an_odd_count(count, caplog, monkeypatch):
    monkeypatch.setattr(all_reduce.log, "handlers", [caplog.handler])
    ops, name = all_reduce.for_mirrored("hierarchical_copy", 1, gpus(count))
    is_even = count % 2 == 0
    assert isinstance(ops, tf.distribute.HierarchicalCopyAllReduce) == is_even
    assert name == ("hierarchical copy" if is_even else "sum on the first device")
    assert ("two equal halves" in caplog.text) != is_even


def traced_sum(ops, count, dtype):
    """Replica i gives 2**i, so the total shows which were counted."""
    strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(count)], ops)
    parts = strategy.experimental_distribute_values_from_function(
        lambda context: tf.identity(tf.constant([2**context.replica_id_in_sync_group] * 2, dtype))
    )

    def on_replica(part):
        return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(part))

    @tf.function
    def total():
        return strategy.experimental_local_results(strategy.run(on_replica, (parts,)))

    return total.get_concrete_function()


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("num_packs", [0, 1, 3])
@pytest.mark.parametrize("dtype", [tf.float32, tf.int64], ids=["float32", "int64"])
def test_hierarchical_copy_counts_every_replica(count, num_packs, dtype):
    ops, _ = all_reduce.for_mirrored("hierarchical_copy", num_packs, gpus(count))
    totals = traced_sum(ops, count, dtype)()
    assert [total.numpy().tolist() for total in totals] == [[2**count - 1] * 2] * count


@pytest.mark.parametrize("algorithm", ["nccl", "hierarchical_copy"])
def test_floats_are_packed_but_int64_is_not(algorithm):
    def is_packed(dtype):
        ops, _ = all_reduce.for_mirrored(algorithm, 2, gpus(2))
        return any(op.type == "SplitV" for op in traced_sum(ops, 2, dtype).graph.get_operations())

    assert (is_packed(tf.float32), is_packed(tf.int64)) == (True, False)


@pytest.mark.parametrize(
    ("requested", "workers", "expected"),
    [
        (None, [Equipment(["a"]), Equipment(["b"])], True),
        (None, [Equipment(["a", "b"])], True),
        ("ring", [Equipment(["a"]), Equipment(["b"])], False),
        (None, [Equipment([]), Equipment([])], False),
        (None, [Equipment(["a", "b"]), Equipment(["c", "b"])], False),
        (None, [Equipment(["a"]), Equipment(["b"], lacks_nccl=True)], False),
    ],
)
def test_nccl_is_the_default_wherever_it_can_work(requested, workers, expected):
    assert all_reduce.takes_nccl(requested, workers) is expected


def test_nccl_that_is_asked_for_and_cannot_work_is_refused():
    with pytest.raises(UserError, match="workers 0 and 2 share a card"):
        all_reduce.takes_nccl("nccl", [Equipment(["a"]), Equipment(["b"]), Equipment(["a"])])
    with pytest.raises(UserError, match="NCCL is not installed"):
        all_reduce.for_mirrored("nccl", 1, Equipment(["a", "b"], lacks_nccl=True))


def test_a_horovod_without_nccl_says_so_on_gpus(caplog, monkeypatch):
    processes.require_horovod()
    from official.distribute import horovod_strategy

    monkeypatch.setattr(horovod_strategy.log, "handlers", [caplog.handler])
    monkeypatch.setattr(horovod_strategy.hvd, "nccl_built", lambda: 0)
    monkeypatch.setattr(horovod_strategy.hvd, "size", lambda: 2)
    assert not horovod_strategy._takes_nccl(0)
    assert "built without NCCL" in caplog.text


# Each worker claims the cards that it is given, and tells what its collectives then ask for.
WORKER = """
import json, sys
import tensorflow as tf
from official.distribute import all_reduce, multi_worker
from official.distribute.resolvers import find_cluster
from official.errors import UserError

def claim(cards):
    all_reduce.Equipment.here = lambda on_gpu: all_reduce.Equipment(cards)

def decide(cards, devices=1, requested=None):
    claim(cards)
    try:
        return multi_worker._agree_on_nccl(cluster, ["/device:CPU:0"] * devices, requested)
    except UserError as error:
        return str(error)

cluster = find_cluster()
own = [f"card {cluster.index}"]
claim(own)
strategy = multi_worker.MultiWorkerStrategy(cluster, ["/device:CPU:0"], None)
add = lambda: tf.distribute.get_replica_context().all_reduce("SUM", tf.ones([]))
graph = tf.function(lambda: strategy.run(add)).get_concrete_function()
collectives = [op for op in graph.graph.get_operations() if op.type == "CollectiveReduceV2"]
print(json.dumps({
    "name": all_reduce.name_of(strategy),
    "hints": [op.get_attr("communication_hint").decode() for op in collectives],
    "total": float(graph()),
    "shared": decide(["one card"]),
    "mixed": decide(own if cluster.index else []),
    "counts": decide(own, devices=1 + cluster.index),
    "flags": decide(own, requested="ring" if cluster.index else None),
}))
"""


@pytest.mark.slow
def test_a_master_and_a_worker_decide_alike(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    master, worker = processes.free_addresses(2)

    def config(job):
        jobs = {"master": [master], "worker": [worker]}
        return {"TF_CONFIG": json.dumps({"cluster": jobs, "task": {"type": job, "index": 0}})}

    start = functools.partial(Process, PYTHON, "worker.py")
    with start(env=config("master")) as first, start(env=config("worker")) as second:
        assert [first.finish().status, second.finish().status] == [0, 0], first.output
    seen, other = (
        json.loads(next(line for line in process.output.splitlines() if line.startswith("{")))
        for process in (first, second)
    )
    assert seen == other
    assert (seen["name"], seen["hints"], seen["total"]) == ("NCCL", ["nccl"], 2)
    assert seen["shared"] is False
    assert "Worker 0 runs on the CPU" in seen["mixed"]
    assert "different numbers of devices" in seen["counts"]
    assert "differ in --all_reduce_alg" in seen["flags"]
