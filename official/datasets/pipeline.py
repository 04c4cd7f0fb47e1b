"""Reads one replica's parts of the global batches: ids are chosen first, then only those decoded.

A batch holds the source's fields, and `id` and `key` for each example. A field whose size varies is
padded with zeros, and comes with its true sizes as `<name>_shape`.
"""

import atexit
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from official import files, seeded_random
from official.datasets import fetching, order
from official.datasets.source import Batch, Example, Rows, Source
from official.distribute.devices import allowed_cores
from official.errors import UserError
from official.internals import graph_hooks

_MOST_PARALLEL_READS = 32


class LocalBatchReader:
    """Yields `replica`'s part of each global batch, from `position` (in examples) to `epochs`."""

    def __init__(
        self,
        source: Source,
        plan: order.Plan,
        replica: int,
        *,
        seed: int,
        shuffle: bool,
        position: int = 0,
        epochs: int = 1,
    ) -> None:
        self._source = source
        self._plan = plan
        self._replica = replica
        self._seed = seed
        self._shuffle = shuffle
        self._start = position
        self._position = position
        self._epochs = range(position // len(source), epochs)
        with tf.device("CPU:0"):
            dataset = tf.data.Dataset.range(self._epochs.start, epochs).flat_map(self._epoch)
            self._dataset = dataset.prefetch(2).with_options(options())
            self.spec: dict[str, tf.TensorSpec] = dataset.element_spec
            self.empty: Batch = {
                name: tf.zeros([size or 0 for size in spec.shape], spec.dtype)
                for name, spec in self.spec.items()
            }
        self._batches: Iterator[Batch] | None = None
        _readers.add(self)

    def rewind(self) -> None:
        """Starts again at the first local batch, without tracing the source anew."""
        self._position = self._start
        self._batches = None

    def read(self) -> Batch:
        """The next local batch may be empty. A bad example raises `UserError`."""
        epoch, offset = divmod(self._position, len(self._source))
        size = min(self._plan.batch_size, len(self._source) - offset)
        rows = self._plan.local_rows(self._replica, size)
        self._position += size
        if not rows:
            return self.empty
        if self._batches is None:
            is_in_memory = self._source.take_at_once(np.arange(0)) is not None
            self._batches = self._from_memory() if is_in_memory else iter(self._dataset)
        try:
            return dict(next(self._batches))
        except tf.errors.OpError:
            files.raise_if_a_read_has_failed()
            for index in self._order(epoch)[offset + rows.start : offset + rows.stop]:
                if fault := find_fault(self._source, int(index)):
                    raise fault from None
            raise

    def _from_memory(self) -> Iterator[Batch]:
        """Gives what the dataset would. Per example, `tf.data` costs more than a small model."""
        size = len(self._plan.local_rows(self._replica))
        for epoch in self._epochs:
            ids, keys = self._ids_and_keys(epoch)
            for start in range(0, len(ids), size):
                rows = slice(start, start + size)
                fields = self._source.take_at_once(ids[rows])
                assert fields is not None
                yield to_tensors(fields | {"id": ids[rows], "key": keys[rows]})

    def _order(self, epoch: int) -> np.ndarray:
        size = len(self._source)
        return order.epoch_order(self._seed, epoch, size) if self._shuffle else np.arange(size)

    def _ids_and_keys(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        epoch = int(epoch)
        already_trained = max(self._start - epoch * len(self._source), 0)
        ids = self._order(epoch)[already_trained:]
        local_batch = self._plan.local_rows(self._replica)
        rows = np.arange(len(ids)) % self._plan.batch_size  # Each id's row in its global batch.
        ids = ids[(local_batch.start <= rows) & (rows < local_batch.stop)]
        return ids, order.example_keys(self._seed, epoch, ids)

    @tf.autograph.experimental.do_not_convert
    def _epoch(self, epoch: tf.Tensor) -> tf.data.Dataset:
        ids, keys = tf.numpy_function(self._ids_and_keys, [epoch], [tf.int64, tf.int64])
        chosen = (tf.ensure_shape(ids, [None]), tf.ensure_shape(keys, [None, 2]))
        examples = map_examples(
            tf.data.Dataset.from_tensor_slices(chosen), self._source, self._load
        )
        size = max(len(self._plan.local_rows(self._replica)), 1)
        same_shapes = all(s.shape.is_fully_defined() for s in examples.element_spec.values())
        return examples.batch(size) if same_shapes else examples.padded_batch(size)

    @tf.autograph.experimental.do_not_convert
    def _load(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        with seeded_random.SeededRandom(key).replacing_tf_random():
            example = self._source.example(index, key)
        _refuse_state(tf.compat.v1.get_default_graph())
        shapes = {
            f"{name}_shape": tf.shape(value)
            for name, value in example.items()
            if not value.shape.is_fully_defined()
        }
        return example | shapes | {"id": index, "key": key}


_readers = weakref.WeakSet[LocalBatchReader]()


@atexit.register
def _stop_reading() -> None:
    """Later, Python would freeze the threads that read ahead, and then wait for them for ever."""
    for reader in list(_readers):
        reader.rewind()


def _refuse_state(graph: tf.Graph) -> None:
    """An example must not depend on which others this replica has read before."""
    nodes = graph_hooks.all_nodes(graph)
    seeded_random.refuse_other_draws(nodes, "The data's source")
    if any(node.op.startswith("Assign") for node in nodes):
        raise UserError(
            "The data's source changes a variable, as Keras's random layers do, so each layout "
            "would get other examples.",
            advice="Put such layers into the model, or use tf.random.",
        )


def to_tensors(rows: Rows) -> Batch:
    with tf.device("CPU:0"):
        return {name: tf.constant(array) for name, array in rows.items()}


def take_rows(batch: Batch, start: tf.Tensor | int, stop: tf.Tensor | int) -> Batch:
    """In a graph: these rows, padded no more than if they had been batched alone."""
    rows = {name: value[start:stop] for name, value in batch.items()}
    for name, value in rows.items():
        if f"{name}_shape" in rows:
            largest = tf.reduce_max(rows[f"{name}_shape"], axis=0)
            trimmed = [
                slice(largest[axis]) if size is None else slice(None)
                for axis, size in enumerate(value.shape[1:])
            ]
            rows[name] = value[:, *trimmed]
    return rows


def add_rows(batch: Batch, count: tf.Tensor) -> Batch:
    """Appends `count` rows of zeros."""
    return {
        name: tf.ensure_shape(
            tf.pad(value, [[0, count]] + [[0, 0]] * (value.shape.rank - 1)), value.shape
        )
        for name, value in batch.items()
    }


def find_fault(source: Source, index: int) -> UserError | None:
    """Says why an example cannot be read. Outside `tf.data`, its reader's own error gets out."""
    try:
        source.peek(index)
    except UserError as error:
        return error
    except tf.errors.OpError as error:
        reason = error.message.split("}} ")[-1].split(" [Op:")[0]
        return UserError(f"{source.name(index)} cannot be read: {reason}")
    return None


def map_examples(
    examples: tf.data.Dataset, source: Source, load: Callable[..., Any]
) -> tf.data.Dataset:
    """Maps on all cores. Each element begins with the index of the example that `load` reads."""
    threads = min(cores, _MOST_PARALLEL_READS) if (cores := allowed_cores()) > 1 else None
    return fetching.map_examples(examples, source, load, threads)


def options() -> tf.data.Options:
    chosen = tf.data.Options()
    chosen.deterministic = True
    chosen.threading.max_intra_op_parallelism = 1
    if overlapping := files.reads_to_overlap():  # Each of them keeps a thread waiting.
        chosen.threading.private_threadpool_size = overlapping + allowed_cores()
    # Freeing a finished iterator waits for the autotuner's thread, which sleeps up to a minute.
    chosen.autotune.enabled = False
    return chosen
