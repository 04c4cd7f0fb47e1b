"""Chooses how a strategy adds up its replicas, and remembers that for the run to report."""

import dataclasses
import logging
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from official.distribute import cards, devices
from official.errors import UserError
from official.internals import tf_hooks

log = logging.getLogger(__name__)

LARGE_TENSOR = 1 << 14  # From this many values on, a tensor may take another way.
_names = weakref.WeakKeyDictionary[tf.distribute.Strategy, str]()


def record(strategy: tf.distribute.Strategy, name: str) -> None:
    _names[strategy] = name


def name_of(strategy: tf.distribute.Strategy) -> str:
    """The all-reduce that `strategy` really uses."""
    if strategy.num_replicas_in_sync == 1:
        return "none"
    return _names.get(strategy, "TensorFlow's choice")


@dataclasses.dataclass(frozen=True)
class Equipment:
    """What one worker has to reduce with."""

    cards: list[str]  # As `cards.identity` names them. Empty on the CPU.
    lacks_nccl: bool = False

    @classmethod
    def here(cls, on_gpu: bool) -> "Equipment":
        if not on_gpu:
            return cls([])
        return cls([cards.identity(i) for i in devices.claimed_gpus()], cards.lacks_nccl())


def nccl_obstacle(workers: Sequence[Equipment]) -> str | None:
    """Says why these workers cannot use NCCL, if they cannot."""
    owners: dict[str, int] = {}
    for index, worker in enumerate(workers):
        if worker.lacks_nccl:
            where = f" on worker {index}" if len(workers) > 1 else ""
            return f"NCCL is not installed{where} (`pip install 'tensorflow[and-cuda]'` brings it)"
        for card in worker.cards:
            if card in owners:
                return f"workers {owners[card]} and {index} share a card, which NCCL refuses"
            owners[card] = index
    return None


def takes_nccl(requested: str | None, workers: Sequence[Equipment]) -> bool:
    """Takes NCCL wherever it can work, unless `requested` names another algorithm."""
    replicas_on_gpus = sum(len(worker.cards) for worker in workers)
    if requested not in (None, "nccl") or replicas_on_gpus < 2:
        return False
    obstacle = nccl_obstacle(workers)
    if obstacle and requested:
        raise UserError(
            f"--all_reduce_alg nccl cannot work: {obstacle}.", advice="Leave the flag out."
        )
    if obstacle:
        log.warning(f"Gradients take a slower way than NCCL: {obstacle}.")
    return not obstacle


def for_mirrored(
    requested: str | None, num_packs: int, equipment: Equipment
) -> tuple[tf.distribute.CrossDeviceOps | None, str]:
    """Returns the `cross_device_ops` of a MirroredStrategy, and their name."""
    count = len(equipment.cards)
    if takes_nccl(requested, [equipment]):
        # TensorFlow's default is NCCL too, through its collective ops, which take no packs.
        is_default = requested is None and num_packs == 1
        return None if is_default else _Nccl(num_packs), "NCCL"
    if requested == "hierarchical_copy" and count > 1:
        if count % 2 == 0:
            return _HierarchicalCopy(num_packs), "hierarchical copy"
        # TensorFlow's would leave the last GPU out of the sum, and say nothing.
        log.warning(
            f"hierarchical_copy needs two equal halves, which {count} GPUs do not make. "
            "The first GPU adds up all of them instead."
        )
    return tf.distribute.ReductionToOneDevice(), "sum on the first device"


class _PackingOnlyFloats(tf.distribute.CrossDeviceOps):
    """A GPU cannot split int64, so packs of it would go through the host, and back."""

    def __init__(self, num_packs: int) -> None:
        super().__init__(num_packs)
        self._unpacked = type(self)(0) if num_packs else None

    def reduce_implementation(self, op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return self._reducer([value]).reduce_implementation(op, value, destinations, options)

    def batch_reduce_implementation(self, op: Any, pairs: Sequence[Any], options: Any) -> Any:
        reducer = self._reducer([value for value, _ in pairs])
        return reducer.batch_reduce_implementation(op, pairs, options)

    def _reducer(self, values: Sequence[Any]) -> Any:
        has_int64 = any(value.values[0].dtype == tf.int64 for value in values)
        return self._unpacked if has_int64 and self._unpacked else super()


class _Nccl(_PackingOnlyFloats, tf.distribute.NcclAllReduce):
    """NCCL waits for every GPU, so one that does not use the sum must still take part."""

    def reduce_implementation(self, *arguments: Any) -> Any:
        return _kept(super().reduce_implementation(*arguments))

    def batch_reduce_implementation(self, *arguments: Any) -> Any:
        return [_kept(total) for total in super().batch_reduce_implementation(*arguments)]


def _kept(total: Any) -> Any:
    for copy in total.values:
        tf_hooks.always_run(copy)
    return total


class _HierarchicalCopy(_PackingOnlyFloats, tf.distribute.HierarchicalCopyAllReduce):
    pass
