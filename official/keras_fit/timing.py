"""Tells `profile_steps` and `official.compare --layouts` of the steps, where those are computed."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from official.distribute.process_group import ProcessGroup
from official.engine.metrics import Sums
from official.engine.observers import step_times
from official.engine.observers.observer import StepReport
from official.engine.observers.profiler import Profiler
from official.keras_fit.settings import FitSettings


class StepWatch:
    """`seconds` is what the last step took."""

    def __init__(self, settings: FitSettings, process_group: ProcessGroup) -> None:
        self.seconds = 0.0
        self.observers = step_times.if_asked_for(settings, process_group, is_fed_between_steps=True)
        if settings.profile_steps:
            self.observers.append(
                Profiler(settings.profile_steps, process_group, Path(str(settings.model_dir)))
            )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for observer in self.observers:
                stack.enter_context(observer.watching())
            yield

    @contextlib.contextmanager
    def step(self, purpose: str, number: int, examples: int) -> Iterator[None]:
        if purpose != "train":
            self.pause()
        observers = self.observers if purpose == "train" else []
        for observer in observers:
            observer.before_step(number)
        started = time.perf_counter()
        yield
        self.seconds = time.perf_counter() - started
        for observer in observers:
            sums = Sums(np.array(examples), {}, {}, {})
            observer.after_step(StepReport(number, [], sums, 0.0, True, self.seconds, 0.0, []))

    def pause(self) -> None:
        for observer in self.observers:
            observer.on_pause()
