"""`official.training.profiling` is now `official.observers.profiler`."""

import contextlib
from pathlib import Path

from official.distribute.team import Team
from official.observers import profiler
from official.observers.profiler import log

__all__ = ["Profiler", "log"]


class Profiler(profiler.Profiler, contextlib.ExitStack):
    def __init__(self, steps: tuple[int, ...], team: Team, folder: Path) -> None:
        profiler.Profiler.__init__(self, steps, team, folder)
        contextlib.ExitStack.__init__(self)
        self.enter_context(self.watching())

    def step(self, number: int) -> contextlib.AbstractContextManager[object]:
        self.before_step(number)
        return self._current_step
