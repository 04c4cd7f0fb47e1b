"""`--profile_steps`: a TensorBoard profile of some steps, and the strategy's own timeline."""

import contextlib
import logging
from pathlib import Path

import tensorflow as tf

from official.distribute.team import Team

log = logging.getLogger(__name__)


class Profiler(contextlib.ExitStack):
    """Records the steps from `steps[0]` to `steps[-1]`. Leaving it ends a recording early."""

    def __init__(self, steps: tuple[int, ...], team: Team, folder: Path) -> None:
        super().__init__()
        self._steps = range(steps[0], steps[-1] + 1) if steps else range(0)
        self._team, self._folder, self._recording = team, folder, False

    def step(self, number: int) -> contextlib.AbstractContextManager[object]:
        """Wrap each step in this."""
        if (number in self._steps) != self._recording:
            self._recording = not self._recording
            with self._team.watchdog.patient():
                self._start() if self._recording else self.close()
        if not self._recording:
            return contextlib.nullcontext()
        return tf.profiler.experimental.Trace("train", step_num=number, _r=1)

    def _start(self) -> None:
        if self._team.is_chief:
            folder = self._folder / "tensorboard"
            self.callback(log.info, f"The profile is in {folder}")
            self.enter_context(tf.profiler.experimental.Profile(str(folder)))
        if timeline := getattr(self._team.strategy, "timeline", None):
            self.enter_context(timeline(self._folder / "timeline.json"))
