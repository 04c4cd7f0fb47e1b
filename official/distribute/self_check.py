"""Runs each collective on numbers with a known answer, before a run trusts it with gradients.

What a collective computes depends on the library, its version, the devices and the transport. So
the check uses the run's own, through the same calls as the step.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from official.distribute import all_reduce, exchange
from official.distribute.process_group import ProcessGroup
from official.errors import UserError

_ALL_TO_ALL = "all-to-all"
_LARGE_SUM = "all-reduce of a large tensor"
_BEYOND_32_BITS = 2**40 + 1


def check_sharing(process_group: ProcessGroup) -> None:
    """Checks the gather by which workers share settings and errors, and the sum that it rests on.

    It raises a `UserError` on each worker that gets a wrong answer.
    """
    size, index = process_group.size, process_group.index
    if size == 1:
        return
    total = process_group.sum(_addend(index, size, tf.int64))
    if not np.array_equal(total, _total(size, tf.int64)):
        raise _refusal(process_group, "sum over the workers", f"worker {index}")
    if process_group.gather(index) != list(range(size)):
        raise _refusal(process_group, "gather", f"worker {index}")


def check_step(process_group: ProcessGroup, deterministic: bool, fp16_compression: bool) -> None:
    """Checks the collectives of a step. The workers must have agreed on the two flags.

    It raises a `UserError` on all workers if any replica gets a wrong answer.
    """
    if process_group.num_replicas > 1:
        dtypes = [tf.float32, tf.float64, tf.int64, *([tf.float16] if fp16_compression else [])]
        process_group.together(lambda: _check_replicas(process_group, dtypes, deterministic))


def _check_replicas(
    process_group: ProcessGroup, dtypes: Sequence[tf.DType], has_all_to_all: bool
) -> None:
    count = process_group.num_replicas

    def on_replica(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        replica = tf.distribute.get_replica_context()
        outputs = {_sum_of(t): replica.all_reduce("SUM", inputs[_sum_of(t)]) for t in dtypes}
        outputs[_LARGE_SUM] = replica.all_reduce("SUM", inputs[_LARGE_SUM])
        if has_all_to_all:
            outputs[_ALL_TO_ALL] = exchange.all_to_all(inputs[_ALL_TO_ALL])
        return outputs

    @tf.function(autograph=False)
    def run() -> Sequence[dict[str, tf.Tensor]]:
        inputs = []
        for replica, device in zip(process_group.replica_ids, process_group.devices, strict=True):
            with tf.device(device):
                inputs.append(tf.nest.map_structure(tf.identity, _inputs(replica, count, dtypes)))
        return process_group.run(on_replica, inputs)

    results = run()
    for replica, outputs in zip(process_group.replica_ids, results, strict=True):
        expected = _expected(replica, count, dtypes)
        for name, found in outputs.items():
            if not np.array_equal(found, expected[name]):
                raise _refusal(process_group, name, f"replica {replica}")


def _inputs(replica: int, count: int, dtypes: Sequence[tf.DType]) -> dict[str, np.ndarray]:
    addends = {_sum_of(dtype): _addend(replica, count, dtype) for dtype in dtypes}
    addends[_LARGE_SUM] = np.resize(_addend(replica, count, tf.float32), all_reduce.LARGE_TENSOR)
    sender_and_receiver = [(replica, receiver) for receiver in range(count)]
    return addends | {_ALL_TO_ALL: np.array(sender_and_receiver, np.float32)}


def _expected(replica: int, count: int, dtypes: Sequence[tf.DType]) -> dict[str, np.ndarray]:
    totals = {_sum_of(dtype): _total(count, dtype) for dtype in dtypes}
    totals[_LARGE_SUM] = np.resize(_total(count, tf.float32), all_reduce.LARGE_TENSOR)
    sender_and_receiver = [(sender, replica) for sender in range(count)]
    return totals | {_ALL_TO_ALL: np.array(sender_and_receiver, np.float32)}


def _addend(index: int, count: int, dtype: tf.DType) -> np.ndarray:
    """One unit at its own place and two at the next, so the total shows who was counted."""
    units = np.zeros(count, dtype.as_numpy_dtype)
    units[index], units[(index + 1) % count] = 1, 2
    return units * _unit(dtype)


def _total(count: int, dtype: tf.DType) -> np.ndarray:
    return np.full(count, 3 * _unit(dtype), dtype.as_numpy_dtype)


def _unit(dtype: tf.DType) -> int:
    return _BEYOND_32_BITS if dtype == tf.int64 else 1


def _sum_of(dtype: tf.DType) -> str:
    return f"all-reduce of {dtype.name}"


def _refusal(process_group: ProcessGroup, collective: str, who: str) -> UserError:
    if collective == _ALL_TO_ALL:
        advice = "Only --deterministic needs it. Drop that, or try another --distribution_strategy."
    elif collective == _sum_of(tf.float16):
        advice = "Only --fp16_compression needs it, so drop that."
    else:  # A worker of an earlier release takes part with other numbers.
        advice = (
            "Check that all workers have one version of Samestep, or try another "
            "--all_reduce_alg or --distribution_strategy."
        )
    return UserError(
        f"The {collective} gave {who} a wrong answer in its test, so nothing was run. Sums go by: "
        f"{all_reduce.name_of(process_group.strategy)}.",
        advice=advice,
    )
