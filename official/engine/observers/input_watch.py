"""Says once if the devices wait for their input."""

import logging

from official.distribute.devices import allowed_cores
from official.distribute.process_group import ProcessGroup
from official.engine.observers.observer import Observer, StepReport

log = logging.getLogger(__name__)

_TOLERATED = 0.1  # The part of the time that a worker may wait.
_LEAST_SECONDS = 5  # A shorter stretch says too little.


class InputWait:
    """Adds up the time that steps take, and the part of it in which they wait for their input."""

    def __init__(self) -> None:
        self.has_warned = False
        self._steps = 0
        self._seconds = 0.0
        self._input_seconds = 0.0

    def add(self, seconds: float, input_seconds: float) -> None:
        self._steps += 1
        if self._steps > 1:  # The first traces, and nothing was read ahead for it.
            self._seconds += seconds
            self._input_seconds += input_seconds

    @property
    def fraction(self) -> float:
        return self._input_seconds / self._seconds if self._seconds >= _LEAST_SECONDS else 0.0

    def warn_once(self, fraction: float, who: str, advice: str) -> None:
        if fraction > _TOLERATED and not self.has_warned:
            self.has_warned = True
            log.warning(f"{who} has waited for input {fraction:.0%} of the time. {advice}")


class InputWatch(Observer):
    """Looks at all workers every `every_steps` steps, and whenever training pauses."""

    def __init__(self, process_group: ProcessGroup, every_steps: int) -> None:
        self._process_group = process_group
        self._every_steps = every_steps
        self._wait = InputWait()

    def must_know_now(self, number: int) -> bool:
        return number % self._every_steps == 0

    def after_step(self, report: StepReport) -> None:
        self._wait.add(report.seconds, report.input_seconds)
        if self.must_know_now(report.number):
            self.on_pause()

    def on_pause(self) -> None:
        if self._wait.has_warned:
            return
        own = [self._wait.fraction, self._process_group.index, allowed_cores()]
        fraction, index, cores = max(self._process_group.gather(own))
        self._wait.warn_once(
            fraction,
            who=f"Worker {index}" if self._process_group.size > 1 else "Training",
            advice=f"Give it more cores than its {cores}, keep the data on a local disk, or store "
            "the images nearer to the size that they are trained at.",
        )
