"""`--profile_steps`: a TensorBoard profile of some steps, and the strategy's own timeline."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from official import files
from official.distribute.process_group import ProcessGroup
from official.engine.observers.observer import Observer
from official.run import exports

log = logging.getLogger(__name__)


class Profiler(Observer):
    """Records the steps from `steps[0]` to `steps[-1]`, or until the loop ends."""

    def __init__(self, steps: tuple[int, ...], process_group: ProcessGroup, folder: Path) -> None:
        self._steps = range(steps[0], steps[-1] + 1) if steps else range(0)
        self._process_group = process_group
        self._folder = folder
        self._is_recording = False
        self._recording = contextlib.ExitStack()
        self._current_step = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._recording, self._current_step:
            yield

    def before_step(self, number: int) -> None:
        self._current_step.close()
        is_wanted = number in self._steps
        if is_wanted != self._is_recording:
            self._process_group.together(self._start if is_wanted else self._recording.close)
            self._is_recording = is_wanted
        if is_wanted:
            # `_r=1` marks the event as a step, for TensorBoard.
            trace = tf.profiler.experimental.Trace("train", step_num=number, _r=1)
            self._current_step.enter_context(trace)

    def must_know_now(self, number: int) -> bool:
        return False

    def on_pause(self) -> None:
        self._current_step.close()

    def _start(self) -> None:
        folder = self._folder  # Only the chief writes to it.
        if self._process_group.is_chief:
            self._recording.enter_context(_profiling(folder / "tensorboard"))
        if timeline := getattr(self._process_group.strategy, "timeline", None):  # Horovod has one.
            if self._process_group.is_chief:
                folder = self._recording.enter_context(files.publishing(folder))
            self._recording.enter_context(timeline(folder / "timeline.json"))


@contextlib.contextmanager
def _profiling(folder: Path) -> Iterator[None]:
    with files.publishing(folder) as staged:
        with exports.writing_in_tensorflow(folder):
            tf.profiler.experimental.start(str(staged))
        try:
            yield
        finally:
            with exports.writing_in_tensorflow(folder):
                tf.profiler.experimental.stop()
    log.info(f"The profile is in {folder}")
