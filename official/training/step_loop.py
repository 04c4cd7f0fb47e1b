"""The one training loop. Every worker runs it, and takes every decision from global values."""

import abc
import contextlib
import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from official.datasets.source import Batch
from official.distribute.team import Team
from official.errors import RunError, UserError, agreed
from official.training import advice
from official.training.compiled_step import CompiledStep
from official.training.metrics import Sums
from official.training.observer import Observer, StepReport
from official.training.state import Progress
from official.training.step import Controls, Outcome, has_changed_nothing
from official.training.task import Task


class NotFinite(RunError):
    """A loss or a gradient is not finite. The weights are those of the step before."""


class NextStep(NamedTuple):
    step: CompiledStep
    shares: Sequence[Batch]  # One for each local replica, on its device.
    controls: Controls
    input_error: UserError | None = None


class StepLoop(abc.ABC):
    """Takes steps and checks them. A subclass gives the batches, and does what lies between.

    Args:
        task: The model and its loss.
        progress: Where the run stands, which the loop changes.
        team: The workers, and this one's replicas.
        micro_batch_size: For the advice when memory runs out.
        observers: They are told of each step, in this order.
    """

    def __init__(
        self,
        task: Task[Any],
        progress: Progress,
        team: Team,
        micro_batch_size: int,
        observers: Sequence[Observer],
    ) -> None:
        self.task = task
        self.settings = task.settings
        self.progress = progress
        self.team = team
        self.observers = observers
        self.stop_agreed = False
        self.input_failed = False  # Whether an example could not be read, on any worker.
        self.is_between_steps = True  # If not, the weights may be ahead of `progress`.
        self._micro_batch_size = micro_batch_size
        self._speedometer = _Speedometer()
        self._reporter = futures.ThreadPoolExecutor(1, thread_name_prefix="reporter")
        # The reporter's thread touches this only while a step runs, and the loop only between.
        self._unreported: StepReport | None = None

    @abc.abstractmethod
    def _go_on(self) -> bool:
        """Does what is due before a step, and returns whether there is one."""

    @abc.abstractmethod
    def _next_step(self) -> NextStep:
        """Returns that step's inputs, and starts on those of the one after."""

    def save(self) -> None:  # noqa: B027
        """Keeps what has been trained, if that is this loop's job."""

    def run(self) -> Any:
        with contextlib.ExitStack() as stack:
            for observer in self.observers:
                stack.enter_context(observer.watching())
            while self._go_on():
                self.train_step()
                self.team.between_steps()

    def train_step(self) -> Outcome:
        progress, watchdog = self.progress, self.team.watchdog
        number = progress.step + 1
        for observer in self.observers:
            observer.before_step(number)

        started = time.perf_counter()
        is_first = self._speedometer.steps == 0  # It traces and compiles, which may take long.
        patience = watchdog.patient() if is_first else contextlib.nullcontext()
        with patience, advice.explaining(self.settings, self._micro_batch_size):
            step, shares, controls, input_error = self._next_step()
            input_seconds = time.perf_counter() - started

            # While the devices work, report the last step.
            reporting = self._reporter.submit(self._report)
            self.is_between_steps = False
            try:
                with watchdog.waiting():
                    outcome = step.run(shares, controls)
            except tf.errors.OpError as error:
                self.is_between_steps = has_changed_nothing(error)
                raise
            finally:
                futures.wait([reporting])

        sums, verdict = outcome.sums, outcome.verdict
        self.is_between_steps = not verdict.applies
        self.stop_agreed = bool(verdict.stop_requested)
        if verdict.input_failed:
            self.input_failed = True
            if progress.step > 0:
                self.save()
            self.team.share_error(input_error)  # It raises that error on every worker.
        self._check_whole(int(sums.examples), controls.batch_size)
        self._check_finite(sums, verdict.gradient_is_finite)

        if self.settings.dtype == "fp16":
            progress.adjust_loss_scale(not verdict.gradient_is_finite)
        progress.step = number
        progress.position += controls.batch_size
        self.is_between_steps = True
        reporting.result()  # Only now, so that an observer's error does not cost the step.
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
            gradient=outcome.gradient,
        )
        if any(observer.must_know_now(number) for observer in self.observers):
            self._report()
        return outcome

    @property
    def _loss_scale(self) -> float:
        return self.progress.loss_scale if self.settings.dtype == "fp16" else 1.0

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
            raise agreed(NotFinite(message))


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
