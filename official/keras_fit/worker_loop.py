"""A worker's loop: our step, on the batches and at the pace of the conductor."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from official.datasets.order import Plan
from official.datasets.source import Batch
from official.distribute.team import Team
from official.keras_fit.orders import Order, Orders
from official.keras_fit.task import KerasOptimizer, KerasTask
from official.observers import step_times
from official.observers.audit import Audit
from official.observers.op_watch import OpWatch
from official.observers.profiler import Profiler
from official.training import advice, graphs, state
from official.training.compiled_step import CompiledStep
from official.training.coupled_step import CoupledStep
from official.training.observer import Observer
from official.training.state import Progress
from official.training.step import Controls, Outcome, Step
from official.training.step_loop import NextStep, NotFinite, StepLoop


class WorkerLoop(StepLoop):
    """Obeys `orders` until their end.

    Args:
        tasks: For each purpose of this call. They share one model.
        variables: All of that model's, as the conductor numbers them.
        orders: From the conductor.
        team: The workers, and this one's replicas.
        parallel_micro_batches: How many micro-batches a replica may run at once.
        step: The steps that the run has already taken.
    """

    def __init__(
        self,
        tasks: Mapping[str, KerasTask],
        variables: list[tf.Variable],
        orders: Orders,
        team: Team,
        parallel_micro_batches: int,
        step: int,
    ) -> None:
        task = tasks.get("train") or next(iter(tasks.values()))
        size = task.settings.micro_batch_size
        super().__init__(task, Progress(step), team, size, _observers(task, team))
        self.ending: Order = {}
        self._tasks = tasks
        self._variables = variables
        self._orders = orders
        self._parallel = parallel_micro_batches
        self._pool = ThreadPoolExecutor(parallel_micro_batches * len(team.devices))
        self._optimizer = KerasOptimizer(task.model) if "train" in tasks else None
        if self._optimizer and self._optimizer.scaler:
            self.steps_to_grow_scale = self._optimizer.scaler.dynamic_growth_steps
        self._batch: Order = {}
        self._graphs: dict[str, tuple[Any, Any]] = {}  # By purpose: a form of batch, and its graph.
        self._fault: str | None = None

    def _go_on(self) -> bool:
        while True:
            order = self._orders.next()
            match order["verb"]:
                case "batch":
                    self._batch = order
                case "train" if self._fault:  # It was ordered before the conductor knew.
                    self._orders.answer(fault=self._fault)
                case "train":
                    return True
                case "test" | "predict":
                    self._pause()
                    self._orders.answer(parts=self._infer(order["verb"]))
                case "read":
                    self._read(order["indices"], order["compares"])
                case "assign":
                    self._assign(order["values"])
                case "go_back":
                    self.progress.step = order["step"]
                case "end":
                    self._pause()
                    self.ending = order
                    return False

    def _next_step(self) -> NextStep:
        controls = Controls(
            batch_size=self._batch["size"],
            learning_rate=0.0,  # The optimizer has its own.
            loss_scale=self._loss_scale,
        )
        shares = [share for [share] in self._batch["shares"]]
        return NextStep(self._graph("train"), shares, controls)

    def train_step(self) -> Outcome | None:  # type: ignore[override]
        is_traced = self._graphs.get("train", [None])[0] == self._batch["form"]
        started = time.perf_counter()
        try:
            with contextlib.nullcontext() if is_traced else self.team.watchdog.patient():
                outcome = super().train_step()
        except NotFinite as error:  # The conductor will want the last good weights.
            self._fault = str(error).replace("--learning_rate", "the learning rate")
            self._orders.answer(fault=self._fault)
            return None
        parts = [{"outputs": outputs} for outputs in outcome.outputs]
        if self.team.is_chief:  # All have the same sums.
            sums = outcome.sums
            parts.append({"loss": sums.losses["model"], "increments": sums.metrics["increments"]})
        self._orders.answer(parts=parts, seconds=time.perf_counter() - started)
        return outcome

    def _infer(self, purpose: str) -> list[dict[str, Any]]:
        """Returns the results of each of this worker's micro-batches, in order."""
        with self.team.watchdog.patient():
            by_replica = self._graph(purpose)

        def run(replica: int, batch: Batch) -> dict[str, Any]:
            size = self._batch["form"]["micro_batch_size"]
            with tf.device(self.team.devices[replica]), advice.explaining(self.settings, size):
                return tf.nest.map_structure(np.asarray, by_replica[replica](batch))

        shares = enumerate(self._batch["shares"])
        running = [self._pool.submit(run, replica, b) for replica, share in shares for b in share]
        return [future.result() for future in running]

    def _graph(self, purpose: str) -> Any:
        """Traces anew when the batches have grown, or a size has turned out to vary."""
        form = self._batch["form"]
        if self._graphs.get(purpose, [None])[0] != form:
            spec = {name: tf.TensorSpec(*field) for name, field in form["fields"].items()}
            trace = self._trace_step if purpose == "train" else self._trace_inference
            self._graphs[purpose] = form, trace(self._tasks[purpose], spec, form)
        return self._graphs[purpose][1]

    def _trace_step(self, task: KerasTask, spec: Any, form: Mapping[str, Any]) -> CompiledStep:
        size = self._micro_batch_size = form["micro_batch_size"]
        plan = Plan(form["micro_batches"] * size, size, self.team.num_replicas)
        assert self._optimizer is not None
        kind = CoupledStep if task.treatment.gathers_outputs else Step
        step = kind(task, self._optimizer, self.team, plan, spec, self._parallel, self.observers)
        return CompiledStep(step, self.settings.deterministic, self.observers)

    def _trace_inference(self, task: KerasTask, spec: Any, _: Any) -> list[graphs.Traced[Any]]:
        def infer(batch: Batch) -> dict[str, Any]:
            if task is self._tasks.get("predict"):
                fields = task.outputs(batch, training=False)
                return {"outputs": {k: v for k, v in fields.items() if k.startswith("output/")}}
            outputs = task.forward(batch, training=False)
            return {"loss": outputs.losses["model"], **outputs.metrics, "outputs": outputs.records}

        strategy = self.team.strategy
        with strategy.scope():
            traced = graphs.trace(infer, spec)
        for observer in self.observers:
            observer.on_graph(traced.graph)
        return [traced.for_replica(replica, strategy) for replica in range(len(self.team.devices))]

    def values(self, indices: Iterable[int]) -> dict[int, np.ndarray]:
        return {index: np.asarray(self._variables[index].numpy()) for index in indices}

    def _read(self, indices: list[int], compares: bool) -> None:
        if self._optimizer:
            self._optimizer.store_scale(self.progress)
        if compares:
            self._pause()
            state.check_agreement(self.task.model, self.team, self.progress.step)
        self._orders.answer(values=self.values(indices if self.team.is_chief else ()))

    def _assign(self, values: Mapping[int, np.ndarray]) -> None:
        if self._optimizer:
            self._optimizer.store_scale(self.progress)
        for index, value in values.items():
            self._variables[index].assign(value)
        if self._optimizer:
            self._optimizer.load_scale(self.progress)


def _observers(task: KerasTask, team: Team) -> list[Observer]:
    settings = task.settings
    observers = step_times.if_asked_for(settings, team, is_fed_between_steps=True)
    if settings.profile_steps:
        observers.append(Profiler(settings.profile_steps, team, Path(settings.model_dir)))
    if settings.audit:
        plan = Plan(settings.batch_size, settings.micro_batch_size, team.num_replicas)
        treatment = task.treatment
        is_fixed = (
            treatment.has_batch_norm or treatment.is_random or bool(treatment.whole_batch_because)
        )
        facts = {"micro_batch_is_fixed": is_fixed, "hazards": [], "has_modes": False}
        observers.append(Audit(task, team, plan, Path(settings.model_dir), **facts))
    if settings.audit or settings.portable:
        observers.append(OpWatch(task, team, Path(settings.model_dir or "")))
    return observers
