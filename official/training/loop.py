"""The training loop. Every worker runs it, and takes every decision from global values."""

import contextlib
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from official.datasets.order import Plan
from official.datasets.pipeline import ShareReader
from official.distribute.team import Team
from official.errors import RunError, agreed
from official.outputs.checkpoints import Checkpoints
from official.training import advice, stopping
from official.training.compiled_step import CompiledStep
from official.training.evaluation import ExactEvaluator
from official.training.feed import Feed
from official.training.metrics import Sums
from official.training.observer import Observer, StepReport
from official.training.optimizer import learning_rate
from official.training.state import State
from official.training.step import Controls, Step
from official.training.task import Task

log = logging.getLogger(__name__)


class TrainingLoop:
    """Trains `state` from where it stands.

    Args:
        task: The model, its data and its loss.
        state: The weights, the optimizer and the progress, all of which the loop changes.
        team: The workers, and this one's replicas.
        plan: How a global batch is cut into micro-batches and shares.
        parallel_micro_batches: How many micro-batches a replica may run at once.
        checkpoints: Where the chief saves.
        is_saved: Whether `state` is in a checkpoint already.
        observers: They are told of each step and evaluation, in this order.
    """

    def __init__(
        self,
        task: Task[Any],
        state: State,
        team: Team,
        plan: Plan,
        parallel_micro_batches: int,
        checkpoints: Checkpoints,
        is_saved: bool,
        observers: Sequence[Observer] = (),
    ) -> None:
        assert task.data.train is not None and state.optimizer is not None
        self.task = task
        self.settings = task.settings
        self.state = state
        self.progress = state.progress
        self.team = team
        self.checkpoints = checkpoints
        self.observers = observers
        self.epoch_size = len(task.data.train)
        self.readers = [
            ShareReader(
                task.data.train,
                plan,
                replica,
                seed=self.settings.seed,
                shuffle=True,
                position=self.progress.position,
                epochs=self.settings.train_epochs,
            )
            for replica in team.replica_ids
        ]
        self._feed = Feed(self.readers, team.devices)
        self._last_position = self.settings.train_epochs * self.epoch_size
        self._micro_batch_size = plan.micro_batch_size
        spec = self.readers[0].spec
        step = Step(task, state.optimizer, team, plan, spec, parallel_micro_batches, observers)
        self._step = CompiledStep(step, warns_of_races=self.settings.deterministic)
        self.evaluator = None
        if task.data.eval:
            self.evaluator = ExactEvaluator(
                task, task.data.eval, team, plan.micro_batch_size, parallel_micro_batches
            )
        self.saved_step = self.progress.step if is_saved else None
        self.stop_agreed = False
        self._speedometer = _Speedometer()
        self._reporter = ThreadPoolExecutor(1, thread_name_prefix="reporter")
        # The reporter's thread touches this only while a step runs, and the loop only between.
        self._unreported: StepReport | None = None

    def run(self) -> bool:
        """Trains to the end, and returns True; or saves and returns False when told to stop."""
        with contextlib.ExitStack() as stack:
            for observer in self.observers:
                stack.enter_context(observer.watching())
            while not self.stop_agreed:
                if self.evaluation_is_scheduled() or self.reason_to_end():
                    self.evaluate()
                    self.save()
                elif self._save_is_scheduled():
                    self.save()
                # Ask again: the evaluation may have been stopped, or have reached the target.
                if self.stop_agreed or self.reason_to_end():
                    break
                self.train_step()
                self.team.between_steps()
            self.save()
        if not self.stop_agreed:
            log.info(self.reason_to_end())
        return not self.stop_agreed

    def train_step(self) -> None:
        progress, watchdog = self.progress, self.team.watchdog
        number = progress.step + 1
        for observer in self.observers:
            observer.before_step(number)

        started = time.perf_counter()
        is_first = self._speedometer.steps == 0  # It traces and compiles, which may take long.
        patience = watchdog.patient() if is_first else contextlib.nullcontext()
        with patience, advice.explaining(self.settings, self._micro_batch_size):
            shares, input_error = self._feed.take()
            input_seconds = time.perf_counter() - started
            controls = self._controls(input_failed=input_error is not None)

            # While the devices work, read the next step's shares, and report the last step.
            is_last = progress.position + controls.batch_size == self._last_position
            if not (is_last or input_error):
                self._feed.read_ahead()
            reporting = self._reporter.submit(self._report)
            with watchdog.waiting():
                sums, verdict, gradient = self._step.run(shares, controls)
            reporting.result()

        self.stop_agreed = bool(verdict.stop_requested)
        if verdict.input_failed:
            if progress.step > 0:
                self.save()
            self.team.share_error(input_error)  # It raises that error on every worker.
        self._check_whole(int(sums.examples), controls.batch_size)
        self._check_finite(sums, verdict.gradient_is_finite)

        if self.settings.dtype == "fp16":
            progress.adjust_loss_scale(overflowed=not verdict.gradient_is_finite)
        progress.step = number
        progress.position += controls.batch_size
        seconds = time.perf_counter() - started
        progress.examples_per_second = self._speedometer.add(controls.batch_size, seconds)

        self._unreported = StepReport(
            number=number,
            shares=shares,
            sums=sums,
            learning_rate=controls.learning_rate,
            was_applied=bool(verdict.applies),
            seconds=seconds,
            input_seconds=input_seconds,
            gradient=gradient,
        )
        if any(observer.must_know_now(number) for observer in self.observers):
            self._report()

    def _controls(self, input_failed: bool) -> Controls:
        settings, position = self.settings, self.progress.position
        left_in_epoch = self.epoch_size - position % self.epoch_size
        batch_size = min(settings.batch_size, left_in_epoch)
        start_epoch = position / self.epoch_size
        end_epoch = (position + batch_size) / self.epoch_size
        return Controls(
            batch_size=batch_size,
            learning_rate=learning_rate(settings, start_epoch, end_epoch),
            loss_scale=self.progress.loss_scale if settings.dtype == "fp16" else 1.0,
            stop_requested=self.team.watchdog.stop_requested,
            input_failed=input_failed,
        )

    def _report(self) -> None:
        """Tells the observers of the last step, unless they know of it."""
        report, self._unreported = self._unreported, None
        if report:
            for observer in self.observers:
                observer.after_step(report)

    def _pause(self) -> None:
        self._report()
        for observer in self.observers:
            observer.on_pause()

    def _check_whole(self, examples: int, batch_size: int) -> None:
        if examples != batch_size:
            message = (
                f"At step {self.progress.step + 1}, the replicas' sums cover {examples} examples, "
                f"but the batch has {batch_size}. The step was not applied. The all-reduce is at "
                "fault: try another --all_reduce_alg."
            )
            raise agreed(RunError(message))

    def _check_finite(self, sums: Sums[np.ndarray], gradient_is_finite: bool) -> None:
        """Ends the run on a loss or gradient that is not finite, unless a lower scale may help."""
        losses = sums.losses
        culprits = [f"the loss term {term!r}" for term in losses if np.isnan(losses[term])]
        can_lower_scale = self.settings.dtype == "fp16" and self.progress.loss_scale > 1
        if not gradient_is_finite and not can_lower_scale:
            culprits.append("the gradient")
        if culprits:
            message = (
                f"At step {self.progress.step + 1}, {culprits[0]} is not finite, or too large to "
                "sum. The step was not applied. Lower --learning_rate, or check the data."
            )
            raise agreed(RunError(message))

    def evaluate(self) -> None:
        progress = self.progress
        self._pause()
        if self.evaluator is None or progress.evaluated_step == progress.step:
            return
        metrics = self.evaluator.run()
        if metrics is None:
            self.stop_agreed = True
            return
        score = stopping.score(self.task, metrics[self.task.monitor])
        progress.add_evaluation(metrics, score, is_scheduled=self.evaluation_is_scheduled())
        self.saved_step = None  # A checkpoint of this step lacks the evaluation.
        for observer in self.observers:
            observer.after_evaluation(metrics)

    def save(self) -> None:
        self._pause()
        if self.saved_step == self.progress.step:
            return
        self.state.check_agreement(self.team)
        self.team.on_chief(self._write_checkpoint)
        self.saved_step = self.progress.step

    def _write_checkpoint(self) -> None:
        keep, best_step = self.settings.keep_checkpoints, self.progress.best_step
        self.checkpoints.save(self.progress.step, self.state.to_bytes(), keep, best_step)

    def evaluation_is_scheduled(self) -> bool:
        epoch, offset = divmod(self.progress.position, self.epoch_size)
        return epoch > 0 and offset == 0 and epoch % self.settings.epochs_between_evals == 0

    def _save_is_scheduled(self) -> bool:
        step = self.progress.step
        return step > 0 and step % self.settings.checkpoint_every_steps == 0

    def reason_to_end(self) -> str | None:
        return stopping.reason_to_end(self.task, self.progress, self.epoch_size)


class _Speedometer:
    """Examples a second. The first step compiles, so it counts only while it is the only one."""

    def __init__(self) -> None:
        self.steps = 0
        self._examples = 0
        self._seconds = 0.0

    def add(self, examples: int, seconds: float) -> float:
        self.steps += 1
        if self.steps == 1:
            return examples / seconds
        self._examples += examples
        self._seconds += seconds
        return self._examples / self._seconds
