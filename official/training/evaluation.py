"""Exact evaluation: each example is scored once, by one replica, and only sums are combined."""

import collections
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import safetensors.numpy
import tensorflow as tf

from official.datasets.order import Plan
from official.datasets.pipeline import ShareReader
from official.datasets.source import Batch, Source
from official.distribute.team import Team
from official.training import figures, sums
from official.training.task import Task

Scores = tuple[tf.Tensor, dict[str, tf.Tensor]]


class Evaluator:
    """Scores `source` in micro-batches that are the same in every layout."""

    def __init__(
        self, task: Task[Any], source: Source, team: Team, micro_batch_size: int, side_by_side: int
    ) -> None:
        self._task, self._source, self._team = task, source, team
        size = task.eval_micro_batch_size or micro_batch_size
        self._plan = Plan(size * team.num_replicas, size, team.num_replicas)
        self._threads = side_by_side * len(team.replica_ids)
        self._ledger = sums.Ledger()
        self._graphs: dict[str, Callable[[Batch], Scores]] = {}

    def run(self, on_progress: Callable[[int], object] = lambda _: None) -> dict[str, Any] | None:
        """Returns the global figures, or None if a stop was requested on the way."""
        ours = self._team.together(lambda: self._score_our_part(on_progress), patient=False)
        parts = [safetensors.numpy.load(part) for part in self._team.gather_bytes(ours)]
        if not all(part.pop("finished") for part in parts):
            return None
        parts = [part for part in parts if part]
        totals = self._ledger.unpack(np.sum([part.pop("sums") for part in parts], axis=0))
        by_id = np.argsort(np.concatenate([part["id"] for part in parts]))
        records = {k: np.concatenate([part[k] for part in parts])[by_id] for k in parts[0]}
        return self._team.on_chief(lambda: figures.summarize(self._task, totals, records))

    def _score_our_part(self, on_progress: Callable[[int], object]) -> bytes:
        watchdog = self._team.watchdog
        total, records = np.int64(0), collections.defaultdict(list)
        for vector, rows in self._scores():
            total = total + vector.numpy()
            for name, values in rows.items():
                records[name].append(values.numpy())
            watchdog.tick()
            on_progress(len(rows["id"]) * self._team.size)
            if watchdog.stop_requested:
                return safetensors.numpy.save({"finished": np.array(False)})
        part = {name: np.concatenate(rows) for name, rows in records.items()}
        part |= {"sums": np.asarray(total)} if part else {}
        return safetensors.numpy.save(part | {"finished": np.array(True)})

    def _scores(self) -> Iterator[Scores]:
        """Runs our micro-batches side by side. No collective is needed, so none can hang."""
        seed = self._task.settings.seed
        with self._team.watchdog.patient():
            readers = [
                ShareReader(self._source, self._plan, replica, seed=seed, shuffle=False)
                for replica in self._team.replica_ids
            ]
            graphs = [self._graph(device, readers[0].spec) for device in self._team.devices]
        running: collections.deque[Future[Scores]] = collections.deque()
        with ThreadPoolExecutor(self._threads) as pool:
            for _ in range(0, len(self._source), self._plan.batch_size):
                for reader, graph in zip(readers, graphs, strict=True):
                    if (batch := reader.read()) is not reader.empty:
                        running.append(pool.submit(graph, batch))
                while len(running) > self._threads:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def _graph(self, device: str, spec: dict[str, tf.TensorSpec]) -> Callable[[Batch], Scores]:
        def score(batch: Batch) -> Scores:
            with tf.device(device):  # Under the scope, this picks the device's copy of the weights.
                outputs = self._task.forward(batch, training=False)
                vector = self._ledger.pack(figures.sums_of(self._task, batch, outputs))
            return vector, {**outputs.records, "id": batch["id"]}

        if device not in self._graphs:
            with self._team.strategy.scope():
                self._graphs[device] = tf.function(score, autograph=False).get_concrete_function(
                    spec
                )
        return self._graphs[device]
