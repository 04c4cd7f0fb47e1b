"""What the workers of a strategy do together outside the step: share values, errors and turns.

All of it rests on the strategy's own all-reduce, so it is the same code for every strategy.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from official import errors
from official.distribute.multi_worker import MultiWorkerStrategy
from official.distribute.watchdog import Watchdog
from official.errors import RunError, agreed
from official.internals import strategy_hooks

T = TypeVar("T")
_WORDS_AT_ONCE = 1 << 22  # 32 MB, which bounds the memory that sending a checkpoint takes.


class ProcessGroup:
    """This worker's view of a strategy. Every worker must call its methods in the same order."""

    def __init__(self, strategy: tf.distribute.Strategy, watchdog: Watchdog | None = None) -> None:
        self.strategy = strategy
        self.watchdog = watchdog or Watchdog()
        # Where an elastic process group may change.
        self.between_steps: Callable[[], None] = lambda: None
        self.num_replicas: int = strategy.num_replicas_in_sync
        self.replica_ids: list[int] = []  # Of this worker's replicas.
        strategy.experimental_distribute_values_from_function(
            lambda context: self.replica_ids.append(context.replica_id_in_sync_group)
        )
        self.size = self.num_replicas // len(self.replica_ids)
        self.index = self.replica_ids[0] // len(self.replica_ids)
        try:
            self.devices: Sequence[str] = strategy.extended.worker_devices
        except RuntimeError:  # The default strategy places nothing.
            self.devices = ["/device:GPU:0" if tf.config.get_visible_devices("GPU") else "/CPU:0"]

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    @property
    def device_type(self) -> str:
        return str(tf.DeviceSpec.from_string(self.devices[0]).device_type)

    def run(self, fn: Callable[..., T], each: Sequence[Any], *shared: Any) -> tuple[T, ...]:
        """Calls `fn(each[i], *shared)` on this worker's i-th replica. Returns their results."""
        with tf.device(self.devices[0]):  # For the default strategy. The others place each replica.
            results = self.strategy.run(fn, (self._per_replica(each), *shared))
        return tuple(self.strategy.experimental_local_results(results))

    def gather_bytes(self, content: bytes) -> list[bytes]:
        """Returns every worker's `content`, in the order of the workers."""
        if self.size == 1:
            return [content]
        sizes = self.sum(np.eye(1, self.size, self.index, np.int64)[0] * len(content))
        if not sizes.any():
            return [b""] * self.size
        starts = np.concatenate([[0], np.cumsum(sizes)])
        # Each worker fills its own stretch of a buffer of zeros, so the sum holds them all.
        words = np.zeros(starts[-1] // 8 + 1, np.int64)
        octets = words.view(np.uint8)
        octets[starts[self.index] : starts[self.index + 1]] = np.frombuffer(content, np.uint8)
        for start in range(0, len(words), _WORDS_AT_ONCE):
            part = words[start : start + _WORDS_AT_ONCE]
            part[:] = self.sum(part)
        return [octets[starts[i] : starts[i + 1]].tobytes() for i in range(self.size)]

    def gather(self, value: Any) -> list[Any]:
        """Returns every worker's `value`, which must be JSON."""
        own = b"" if value is None else json.dumps(value).encode()  # Most often, all have None.
        return [json.loads(content) if content else None for content in self.gather_bytes(own)]

    def value_of(self, worker: int, value: T) -> T:
        """Returns that worker's `value`, which must be JSON. The others' are not sent."""
        shared: T = self.gather(value if self.index == worker else None)[worker]
        return shared

    def together(self, work: Callable[[], T], patient: bool = True) -> T:
        """Does slow `work` on every worker. If it fails on one, it raises that error on all."""
        try:
            with self.watchdog.patient() if patient else contextlib.nullcontext():
                result = work()
        except RunError as error:
            self.share_error(error)
            raise
        self.share_error(None)
        return result

    def on_chief(self, work: Callable[[], T]) -> T:
        """Does slow `work` on the chief. All get its result, which must be JSON, or its error."""
        result: Any = self.together(work if self.is_chief else lambda: None)
        shared: T = self.value_of(0, result)
        return shared

    def share_error(self, error: RunError | None) -> None:
        """Raises on every worker the first error that any of them has."""
        has_failed = self.gather(True if error else None)
        if any(has_failed):
            index = has_failed.index(True)
            first = errors.from_json(self.value_of(index, errors.to_json(error) if error else {}))
            if index:
                first.cause = f"Worker {index}: {first.cause}"
            raise agreed(first)

    def sum(self, words: np.ndarray) -> np.ndarray:
        """Adds up an int64 array over the workers."""
        each = []
        for position, device in enumerate(self.devices):
            with tf.device(device):
                each.append(tf.identity(np.zeros_like(words) if position else words))
        with self.watchdog.waiting():
            return np.asarray(self.strategy.reduce("SUM", self._per_replica(each), axis=None))

    def abort_collectives(self) -> None:
        """Has them fail, now and from now on. Any thread may call it."""
        strategy_hooks.abort_collectives()
        if isinstance(self.strategy, MultiWorkerStrategy) and self.strategy.memory:
            self.strategy.memory.abort()

    def _per_replica(self, each: Sequence[Any]) -> Any:
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: each[context.replica_id_in_sync_group - self.replica_ids[0]]
        )
