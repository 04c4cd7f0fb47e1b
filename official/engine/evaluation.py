"""Exact evaluation: each example is scored once, by one replica, and only sums are combined."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import tensorflow as tf

from official import seeded_random
from official.datasets.order import Plan
from official.datasets.pipeline import LocalBatchReader
from official.datasets.source import Batch, Source
from official.distribute.process_group import ProcessGroup
from official.engine import advice, metrics
from official.engine.feed import to_device
from official.engine.observers.observer import Observer
from official.engine.sums import fixed_point
from official.engine.tracing import graphs, keras_layers
from official.internals import graph_hooks
from official.training.task import Task


class _Scores(NamedTuple):
    """What some examples add to an evaluation, as tensors or as arrays."""

    packed_sums: Any  # int64 [n]: their packed sums.
    records: dict[str, Any]  # [examples, ...]: `id`, and the task's own records.


class ExactEvaluator:
    """Scores `source` in micro-batches that are the same in every layout.

    Attributes:
        records: Those of all examples in the last finished `run`, ordered by id.
    """

    def __init__(
        self,
        task: Task[Any],
        source: Source,
        process_group: ProcessGroup,
        micro_batch_size: int,
        parallel_micro_batches: int,
        observers: Sequence[Observer] = (),
    ) -> None:
        self.records: dict[str, np.ndarray] = {}
        self._observers = observers
        self._task = task
        self._source = source
        self._process_group = process_group
        size = task.eval_micro_batch_size or micro_batch_size
        self._plan = Plan(size * process_group.num_replicas, size, process_group.num_replicas)
        self._threads = parallel_micro_batches * len(process_group.replica_ids)
        self._packer = fixed_point.SumPacker()
        self._readers: list[LocalBatchReader] = []
        self._graphs: list[graphs.Traced[_Scores]] = []

    def run(self, on_progress: Callable[[int], object] = lambda _: None) -> dict[str, Any] | None:
        """Returns the global metrics, or None if a stop was requested on the way."""
        process_group = self._process_group
        local = process_group.together(lambda: self._score_local(on_progress), patient=False)
        if any(process_group.gather(local is None)):
            return None
        assert local is not None

        # A worker that had no example sends no sums and no records.
        packed_by_worker = process_group.gather_bytes(local.packed_sums.tobytes())
        packed_sums = sum(
            np.frombuffer(content, np.int64) for content in packed_by_worker if content
        )
        sums = tf.nest.map_structure(np.asarray, self._packer.unpack(tf.constant(packed_sums)))

        contents = process_group.gather_bytes(safetensors.numpy.save(local.records))
        records = _concatenate(map(safetensors.numpy.load, contents))
        by_id = np.argsort(records["id"])
        self.records = records = {name: rows[by_id] for name, rows in records.items()}
        return process_group.on_chief(lambda: metrics.summarize(self._task, sums, records))

    def _score_local(self, on_progress: Callable[[int], object]) -> _Scores | None:
        """Returns the scores of this worker's examples, or None if it must stop."""
        watchdog = self._process_group.watchdog
        packed_sums = np.zeros(0, np.int64)
        records: list[dict[str, np.ndarray]] = []
        for scores in self._score_micro_batches():
            packed_sums = (
                packed_sums + scores.packed_sums.numpy() if records else scores.packed_sums.numpy()
            )
            records.append({name: rows.numpy() for name, rows in scores.records.items()})
            watchdog.tick()
            on_progress(len(scores.records["id"]) * self._process_group.size)
            if watchdog.stop_requested:
                return None
        return _Scores(packed_sums, _concatenate(records))

    def _score_micro_batches(self) -> Iterator[_Scores]:
        """Runs this worker's in parallel. No collective is needed, so none can hang."""
        seed = self._task.settings.seed
        with self._process_group.watchdog.patient():
            readers = self._readers = self._readers or [
                LocalBatchReader(self._source, self._plan, replica, seed=seed, shuffle=False)
                for replica in self._process_group.replica_ids
            ]
            self._graphs = self._graphs or self._trace(readers[0].spec)
        for reader in readers:
            reader.rewind()
        running: collections.deque[Future[_Scores]] = collections.deque()
        with ThreadPoolExecutor(self._threads) as pool:
            for _ in range(0, len(self._source), self._plan.batch_size):
                for replica, reader in enumerate(readers):
                    batch = reader.read()
                    if batch is not reader.empty:
                        running.append(pool.submit(self._score, replica, batch))
                while len(running) > self._threads:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def _trace(self, spec: dict[str, tf.TensorSpec]) -> list[graphs.Traced[_Scores]]:
        """Returns a graph for each local replica."""
        batch_size = self._task.settings.batch_size

        def score(batch: Batch) -> _Scores:
            outputs = keras_layers.forward(self._task, batch, False, batch_size)
            packed_sums = self._packer.pack(metrics.sums_of(self._task, batch, outputs))
            return _Scores(packed_sums, {**outputs.records, "id": batch["id"]})

        strategy = self._process_group.strategy
        with strategy.scope():
            traced = graphs.trace(score, spec)
        seeded_random.refuse_other_draws(graph_hooks.all_nodes(traced.graph), "The model")
        for observer in self._observers:
            observer.on_graph(traced.graph)
        replicas = range(len(self._process_group.devices))
        return [traced.for_replica(replica, strategy) for replica in replicas]

    def _score(self, replica: int, batch: Batch) -> _Scores:
        device = self._process_group.devices[replica]
        with tf.device(device), advice.explaining(self._task.settings, self._plan.micro_batch_size):
            return self._graphs[replica](to_device(batch, device))


def _concatenate(parts: Iterable[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    rows = collections.defaultdict(list)
    for part in parts:
        for name, values in part.items():
            rows[name].append(values)
    return {name: np.concatenate(values) for name, values in rows.items()}
