"""The driver's side of the steps that workers compute. `commands` lists what it sends."""

import collections
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.command import tuning
from official.command.reporting import Hardware
from official.datasets.order import Plan
from official.distribute.watchdog import Watchdog
from official.errors import RunError
from official.keras_fit import captures, python_ops, sharding
from official.keras_fit.batches import GlobalBatch, UnreadRows
from official.keras_fit.captures import Captures
from official.keras_fit.executor import Answer
from official.keras_fit.pool import WorkerPool
from official.keras_fit.settings import FitSettings
from official.keras_fit.steps import Steps
from official.keras_fit.tracing import Purpose, TracedStep
from official.keras_fit.weights import Weights
from official.splitting import compiler, importing
from official.splitting.costs import Costs
from official.splitting.execution import Sharding
from official.splitting.graph import Function, Tensor
from official.splitting.placements import REPLICATED, ROWS

log = logging.getLogger(__name__)

_COSTLY_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class _Split:
    """A step as the workers have it."""

    step: TracedStep
    key: int
    sharding: Sharding
    whole_fields: set[str]  # Each replica gets all of their rows.
    outputs_in_rows: list[bool]
    written: set[int]  # The numbers of the variables that it changes.


class OnWorkers:
    """An `Executor`.

    Args:
        steps: The model's traced steps.
        settings: The flags.
        pool: Workers that have been started.
        call: The purpose of the whole call.
        signals: It is told if a worker has been asked to stop.
    """

    def __init__(
        self,
        steps: Steps,
        settings: FitSettings,
        pool: WorkerPool,
        call: Purpose,
        signals: Watchdog,
    ) -> None:
        self.weights = Weights(self)
        self._steps = steps
        self._settings = settings
        self._pool = pool
        self._call = call
        self._signals = signals
        self._captures = Captures(self.weights)
        self._splits: dict[TracedStep, _Split] = {}
        self._python: dict[str, Any] = {}  # The `NodeDef` of each such op, by its token.
        self._running = collections.deque[tuple[_Split, UnreadRows | None]]()
        self._answered = collections.deque[Answer]()  # Those that a `read` has had to wait for.
        self._said: set[str] = set()

    @functools.cached_property
    def hardware(self) -> Hardware:
        """Waits for the workers, which start while the first step is traced."""
        self._pool.assemble(self._call, self._settings)
        self._pool.tell(verb="begin", flags=dataclasses.asdict(self._settings))
        return Hardware(**self._pool.members[0]["hardware"])

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        if self._pool.layout.cluster.size > 1:  # The other hosts must hear of any error.
            _ = self.hardware
        with contextlib.closing(self.weights):
            yield

    def prepare(self, purpose: Purpose, batch: GlobalBatch) -> None:
        self._split_for(purpose, batch)

    def _split_for(self, purpose: Purpose, batch: GlobalBatch) -> _Split:
        with self.weights.unwatched():
            step = self._steps.for_batch(purpose, batch)
            if step not in self._splits:
                self._splits[step] = self._split(step, batch.size)
        return self._splits[step]

    def load(self, purpose: Purpose, batch: GlobalBatch) -> None:
        split = self._loaded = self._split_for(purpose, batch)
        if self._pool.wants_values():
            self._pool.note_values(self.read(self.weights.numbers, compares=False))

        self._unread = batch.unread
        if batch.unread:
            span = tuple(batch.unread.span)
            self._pool.tell(verb="batch", key=split.key, span=span)
            return

        def fields_of(replica: int) -> list[list[np.ndarray]]:
            return [
                [
                    array if name in split.whole_fields else array[split.sharding.rows_of(shard)]
                    for name, array in batch.fields.items()
                ]
                for shard in split.sharding.shards_of(replica)
            ]

        for worker, member in enumerate(self._pool.members):
            local_batches = list(map(fields_of, member["replicas"]))
            self._pool.tell_one(worker, verb="batch", key=split.key, local_batches=local_batches)

    def compute(self, number: int) -> None:
        self.weights.before_step(self._loaded.written)
        self._pool.tell(verb="compute", number=number)
        self._running.append((self._loaded, self._unread))

    def answer(self) -> Answer:
        return self._answered.popleft() if self._answered else self._receive()

    def _receive(self) -> Answer:
        split, unread = self._running.popleft()
        chief, *others = range(len(self._pool.members))
        while "token" in (first := self._pool.answer_of(chief)):
            self._run_python(first["token"], first["arguments"])
        answers = [first, *map(self._pool.answer_of, others)]
        self._signals.stop_requested |= any(answer["stop_requested"] for answer in answers)
        if unread and self._settings.model_dir:
            unread.hashes = np.concatenate([answer["row_hashes"] for answer in answers])

        whole = iter(first["whole"])
        pieces = zip(*(shard for answer in answers for shard in answer["shards"]), strict=True)
        outputs = [
            np.concatenate(next(pieces)) if in_rows else next(whole)
            for in_rows in split.outputs_in_rows
        ]
        return Answer(split.step.result(outputs), first["seconds"])

    def read(self, numbers: list[int], compares: bool) -> Mapping[int, np.ndarray]:
        while self._running:
            self._answered.append(self._receive())
        self._pool.tell(verb="read", numbers=numbers, compares=compares)
        answer = self._pool.answers()[0]
        if answer["have_drifted"]:
            self.assign(answer["values"])
        return dict(answer["values"])

    def assign(self, values: Mapping[int, np.ndarray]) -> None:
        self._pool.tell(verb="assign", values=values)

    def _split(self, step: TracedStep, batch_size: int) -> _Split:
        settings = self._settings
        example = self._steps.example_shapes(step.purpose)
        fields = [
            Tensor(spec.dtype, spec.shape, (batch_size, *example[name]))
            for name, spec in step.specs.items()
        ]
        inputs = [*fields, *captures.as_inputs(step)]
        graph = importing.read(step.function.graph, inputs).pruned()
        numbers = self._captures.add(step, graph)
        python = [node for node in step.nodes if node.op in python_ops.OP_TYPES]
        self._python |= {node.attr["token"].s.decode(): node for node in python}

        may_have_groups = step.trains_batch_norm and not step.differentiates_batch_norm_twice
        has_groups = may_have_groups and settings.micro_batch_size is not None
        replicas = self.hardware.workers * self.hardware.replicas
        shards, how = sharding.choose(settings, batch_size, replicas, has_groups)
        how = dataclasses.replace(how, compiles=how.compiles and step.purpose == "train")
        is_one_group = may_have_groups and len(shards.bounds) == 2  # That needs no all-reduce.
        in_groups = has_groups or is_one_group
        whole_fields = {
            name
            for name, spec in step.specs.items()
            if batch_size < 2 or spec.dtype == tf.string or spec.dtype.is_complex
        }
        placements = [REPLICATED if name in whole_fields else ROWS for name in step.specs]
        program, costs = compiler.split(
            graph, placements, max(batch_size, 1), how, in_groups, step.purpose == "predict"
        )
        self._comment(shards, costs, has_groups)

        key = len(self._splits)
        self._pool.tell(
            verb="program",
            key=key,
            purpose=step.purpose,
            program=program.encode(),
            sharding=dataclasses.asdict(shards),
            fields=[(spec.shape[1:].as_list(), spec.dtype.name) for spec in step.specs.values()],
            are_whole=[name in whole_fields for name in step.specs],
            hashes_rows=bool(settings.model_dir),
            captures=numbers,
            new_captures=self._captures.unsent,
            calls_python=bool(python),
        )
        self._captures.unsent = {}
        in_rows = [number in program.in_rows for number in program.outputs]
        return _Split(step, key, shards, whole_fields, in_rows, _written(graph, numbers))

    def _comment(self, shards: Sharding, costs: Costs, has_groups: bool) -> None:
        """Says each thing once, and only of batches of the usual size."""
        batch_size = shards.bounds[-1]
        if batch_size != self._settings.batch_size:
            return
        if has_groups and self._is_new("groups"):
            log.info(
                f"Batch norm takes each micro-batch of {self._settings.micro_batch_size} alone."
            )
        if shards.num_replicas > shards.plan.batch_size and self._is_new("idle"):
            plan = Plan(batch_size, shards.bounds[1], shards.num_replicas)
            tuning.warn_of_idle_replicas(plan, group_size=None, dashes="")
        is_shared = shards.num_replicas > 1 and batch_size > 1
        if is_shared and costs.repeated_share > _COSTLY_SHARE and self._is_new("repeated"):
            log.warning(
                f"Each replica computes about {costs.repeated_share:.0%} of the step for the whole "
                f"batch, most of it in {costs.culprit}. The result is right, but it is slower."
            )

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def _run_python(self, token: str, arguments: Sequence[np.ndarray]) -> None:
        try:
            with self.weights.in_mid_step():
                results = python_ops.run(self._python[token], arguments)
        except tf.errors.OpError as error:  # The workers are in mid-step, and cannot go on.
            raise RunError(f"Python inside the step has failed: {error.message}") from None
        self._pool.tell(verb="python", token=token, results=results)


def _written(graph: Function, numbers: Sequence[int]) -> set[int]:
    handles = graph.inputs[len(graph.inputs) - len(numbers) :]
    written = {handle for op in graph.ops for handle in op.writes}
    return {number for number, handle in zip(numbers, handles, strict=True) if handle in written}
