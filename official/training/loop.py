"""The training loop. Every worker runs it, and takes every decision from global values."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

import numpy as np

from official.datasets.order import Plan
from official.datasets.pipeline import ShareReader
from official.distribute.team import Team
from official.errors import RunError, UserError, agreed
from official.training import console, figures
from official.training.audit import Audit
from official.training.checkpoints import Checkpoints
from official.training.evaluation import Evaluator
from official.training.optimizer import learning_rate
from official.training.profiling import Profiler
from official.training.report import History
from official.training.state import State
from official.training.step import Totals, TrainStep
from official.training.task import Task

log = logging.getLogger(__name__)


class Loop:
    """Trains `state` from where it stands."""

    def __init__(
        self,
        task: Task[Any],
        state: State,
        team: Team,
        plan: Plan,
        side_by_side: int,
        folder: Path,
        is_saved: bool,
    ) -> None:
        assert task.data.train is not None and state.optimizer is not None
        self.task, self.settings, self.team, self.state = task, task.settings, team, state
        self.progress = state.progress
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
        self.step = TrainStep(task, state.optimizer, team, plan, self.readers[0].spec, side_by_side)
        self.evaluator = task.data.eval and Evaluator(
            task, task.data.eval, team, plan.micro_batch_size, side_by_side
        )
        self.checkpoints = Checkpoints(folder)
        self.history = History(folder)
        self.profiler = Profiler(self.settings.profile_steps, team, folder)
        self.audit = Audit(task, team, plan, folder) if self.settings.audit else None
        self.saved_step = self.progress.step if is_saved else None
        self.window: dict[str, np.ndarray] = {}  # The sums since the last record.
        self.is_compiled = False
        self.timed_examples, self.timed_seconds = 0, 0.0
        self.stop_agreed = False

    def run(self) -> bool:
        """Trains to the end, and returns True; or saves and returns False when told to stop."""
        settings, progress = self.settings, self.progress
        self.team.on_chief(lambda: self.history.rewind(progress.step))
        total = settings.train_epochs * self.epoch_size
        self.bar = console.progress_bar("Training", total, progress.position, self.team.is_chief)
        with self.bar, self.profiler:
            while not self.stop_agreed:
                if self.evaluation_is_scheduled() or self.reason_to_end():
                    self.evaluate()
                    self.save()
                elif progress.step and progress.step % settings.checkpoint_every_steps == 0:
                    self.save()
                if self.stop_agreed or self.reason_to_end():
                    break
                with self.profiler.step(progress.step + 1):
                    self.train_step()
                if progress.step % settings.log_every_steps == 0:
                    self.record_training()
                self.team.between_steps()
            self.save()
        if not self.stop_agreed:
            log.info(self.reason_to_end())
        return not self.stop_agreed

    def train_step(self) -> None:
        settings, progress, watchdog = self.settings, self.progress, self.team.watchdog
        started = time.perf_counter()
        size = min(settings.batch_size, self.epoch_size - progress.position % self.epoch_size)
        loss_scale = progress.loss_scale if settings.dtype == "fp16" else 1.0
        with contextlib.nullcontext() if self.is_compiled else watchdog.patient():
            # A worker that cannot read still joins the step, to tell the others.
            try:
                shares, fault = [reader.read() for reader in self.readers], None
            except UserError as error:
                shares, fault = [reader.empty for reader in self.readers], error
            with watchdog.waiting():
                signals = [watchdog.stop_requested, fault is not None]
                totals = self.step.sum(shares, size, loss_scale, signals)
            self.stop_agreed, any_fault = map(bool, totals.signals)
            if any_fault:
                if progress.step:
                    self.save()
                self.team.share_error(fault)
            self.check_finite(totals)
            epochs = (
                progress.position / self.epoch_size,
                (progress.position + size) / self.epoch_size,
            )
            self.rate = learning_rate(settings, *epochs)
            if totals.gradient_is_finite:
                self.step.update(totals, self.rate, loss_scale)
        if settings.dtype == "fp16":
            progress.adjust_loss_scale(overflowed=not totals.gradient_is_finite)
        progress.step += 1
        progress.position += size
        self.note_speed(size, time.perf_counter() - started)
        self.is_compiled = True
        if self.audit:
            self.audit.record(progress.step, shares, totals, self.step)
        self.window = {
            name: self.window.get(name, 0) + v
            for name, v in totals.sums.items()
            if not name.startswith("average/")
        }
        if not self.bar.disable:
            self.bar.set_postfix_str(console.describe(self.window_figures()), refresh=False)
            self.bar.update(size)

    def check_finite(self, totals: Totals) -> None:
        """Ends the run on a loss or gradient that is not finite, unless a lower scale may help."""
        losses = figures.section(totals.sums, "loss")
        bad = [f"the loss term {term!r}" for term, total in losses.items() if np.isnan(total)]
        can_rescale = self.settings.dtype == "fp16" and self.progress.loss_scale > 1
        if not totals.gradient_is_finite and not can_rescale:
            bad.append("the gradient")
        if bad:
            raise agreed(
                RunError(
                    f"At step {self.progress.step + 1}, {bad[0]} is not finite, or too large to "
                    "sum. The step was not applied. Lower --learning_rate, or check the data."
                )
            )

    def note_speed(self, examples: int, seconds: float) -> None:
        """The first step counts only for as long as it is the only one."""
        if self.is_compiled:
            examples = self.timed_examples = self.timed_examples + examples
            seconds = self.timed_seconds = self.timed_seconds + seconds
        self.progress.examples_per_second = examples / seconds

    def evaluation_is_scheduled(self) -> bool:
        epoch, offset = divmod(self.progress.position, self.epoch_size)
        return epoch > 0 and offset == 0 and epoch % self.settings.epochs_between_evals == 0

    def reason_to_end(self) -> str | None:
        settings, progress, monitor = self.settings, self.progress, self.task.monitor
        if progress.position >= settings.train_epochs * self.epoch_size:
            return f"Finished {settings.train_epochs} epochs at step {progress.step}."
        if settings.max_train_steps is not None and progress.step >= settings.max_train_steps:
            return f"Reached --max_train_steps at step {progress.step}."
        if not progress.scores:
            return None
        threshold = settings.stop_threshold
        if threshold is not None and progress.scores[-1] >= self.score(threshold):
            return f"The {monitor} has reached --stop_threshold {threshold:g}."
        since_best = len(progress.scores) - 1 - int(np.argmax(progress.scores))
        if 0 < settings.early_stopping_patience <= since_best:
            return f"Stopped early: no better {monitor} in {since_best} evaluations."
        return None

    def score(self, value: float) -> float:
        """The monitored figure, turned so that higher is better."""
        return -value if self.task.monitor == "loss" else value

    def evaluate(self) -> None:
        progress = self.progress
        self.record_training()
        if not self.evaluator or progress.evaluated_step == progress.step:
            return
        result = self.evaluator.run()
        if result is None:
            self.stop_agreed = True
            return
        progress.evaluated_step, progress.evaluation, self.saved_step = progress.step, result, None
        score = self.score(result[self.task.monitor])
        if self.evaluation_is_scheduled():  # Where a user happens to stop must not change the run.
            progress.scores.append(score)
        if progress.best_score is None or score > progress.best_score:
            progress.best_score, progress.best_step = score, progress.step
        self.record("eval", result, f"on {result['examples']:,} examples")
        self.team.on_chief(lambda: self.history.show(progress.step, self.task.pictures()))

    def window_figures(self) -> dict[str, Any]:
        return figures.summarize(self.task, self.window)

    def record_training(self) -> None:
        if self.window:
            speed = f"at {self.progress.examples_per_second:,.1f} examples/s"
            self.record("train", self.window_figures(), speed, learning_rate=self.rate)
            self.window = {}

    def record(self, split: str, result: dict[str, Any], remark: str, **more: float) -> None:
        step, epoch = self.progress.step, self.progress.position / self.epoch_size
        log.info(
            f"step {step:<6} epoch {epoch:<6.2f} {split:<5}  {console.describe(result)}  {remark}"
        )
        self.team.on_chief(
            lambda: self.history.record(split, step, result | {"epoch": epoch} | more)
        )

    def save(self) -> None:
        progress = self.progress
        self.record_training()
        if self.saved_step == progress.step:
            return
        self.state.check_agreement(self.team)
        keep = self.settings.keep_checkpoints
        self.team.on_chief(
            lambda: self.checkpoints.save(
                progress.step, self.state.to_bytes(), keep, progress.best_step
            )
        )
        self.saved_step = progress.step
