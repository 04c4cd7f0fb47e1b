"""Brings a worker's local batches to their devices, a step before they are needed."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import tensorflow as tf

from official.datasets.pipeline import LocalBatchReader
from official.datasets.source import Batch
from official.errors import RunError

# TensorFlow keeps these types in the host's memory, even for a GPU's kernels.
_HOST_DTYPES = (tf.int32, tf.string)


class LocalBatches(NamedTuple):
    """A worker that cannot read has empty ones. It still joins the step, to tell the others."""

    batches: list[Batch]  # One for each local replica.
    error: RunError | None


class Feed:
    """Takes each local replica's local batch from its reader, and copies it to its device."""

    def __init__(self, readers: Sequence[LocalBatchReader], devices: Sequence[str]) -> None:
        self._readers = readers
        self._devices = devices
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="feed")
        self._next: Future[LocalBatches] | None = None

    def read_ahead(self) -> None:
        """Starts on the local batches that `take` will return next."""
        self._next = self._thread.submit(self._read)

    def take(self) -> LocalBatches:
        started, self._next = self._next, None
        return started.result() if started else self._read()

    def close(self) -> None:
        """Stops what reads ahead, without waiting for it.

        The garbage collector must not do that. It may run on a thread that it would wait for.
        """
        for reader in self._readers:
            self._thread.submit(reader.rewind)

    def _read(self) -> LocalBatches:
        try:
            batches, error = [reader.read() for reader in self._readers], None
        except RunError as fault:
            batches, error = [reader.empty for reader in self._readers], fault
        return LocalBatches(list(map(to_device, batches, self._devices)), error)


def to_device(batch: Batch, device: str) -> Batch:
    """Empty batches go this way too: a graph is built anew whenever an input lies elsewhere."""
    if "GPU" not in device:
        return batch
    with tf.device(device):
        return {
            name: value if value.dtype in _HOST_DTYPES else tf.identity(value)
            for name, value in batch.items()
        }
