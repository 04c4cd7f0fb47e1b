"""Says once if the devices wait for their input."""

import logging

from official.distribute.devices import allowed_cores
from official.distribute.team import Team
from official.training.observer import Observer, StepReport

log = logging.getLogger(__name__)

TOLERATED = 0.1  # The part of the time that a worker may wait.
LEAST_SECONDS = 5  # A shorter stretch says too little.


class InputWatch(Observer):
    """Looks at all workers every `every_steps` steps, and whenever training pauses."""

    def __init__(self, team: Team, every_steps: int) -> None:
        self._team = team
        self._every_steps = every_steps
        self._steps = 0
        self._seconds = 0.0
        self._input_seconds = 0.0
        self._has_warned = False

    def must_know_now(self, number: int) -> bool:
        return number % self._every_steps == 0

    def after_step(self, report: StepReport) -> None:
        self._steps += 1
        if self._steps > 1:  # Nothing was read ahead for the first.
            self._seconds += report.seconds
            self._input_seconds += report.input_seconds
        if self.must_know_now(report.number):
            self.on_pause()

    def on_pause(self) -> None:
        if self._has_warned:
            return
        waited = self._input_seconds / self._seconds if self._seconds >= LEAST_SECONDS else 0.0
        workers = self._team.gather([waited, self._team.index, allowed_cores()])
        waited, index, cores = max(workers)
        if waited > TOLERATED:
            self._has_warned = True
            who = f"Worker {index}" if self._team.size > 1 else "Training"
            log.warning(
                f"{who} has waited for input {waited:.0%} of the time. Give it more cores than "
                f"its {cores}, keep the data on a local disk, or store the images nearer to the "
                "size that they are trained at."
            )
