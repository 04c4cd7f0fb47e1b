"""Times a run's first steps for `official.compare --layouts`, and then stops it."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import tensorflow as tf

from official import files
from official.distribute.process_group import ProcessGroup
from official.engine.observers.observer import Observer, StepReport
from official.internals import tf_hooks
from official.outputs.timing import VARIABLE, Request, Timing
from official.training.settings import Settings

_WARM_UP_STEPS = 3
_LEAST_STEPS = 5


def if_asked_for(
    settings: Settings, process_group: ProcessGroup, is_fed_between_steps: bool = False
) -> list[Observer]:
    if VARIABLE not in os.environ:
        return []
    request = Request(**json.loads(os.environ[VARIABLE]))
    return [StepTimes(request, settings, process_group, is_fed_between_steps)]


class AllReduceClock:
    """From the first replica's last gradient to its last sum, which nothing else overlaps."""

    def __init__(self) -> None:
        with tf.device("CPU:0"):
            self._seconds = tf.Variable(0, dtype=tf.float64)
        self.is_in_graph = False

    def watch(self, sent: Sequence[tf.Tensor], received: Sequence[tf.Tensor]) -> None:
        """For `Observer.on_all_reduce`. Under --deterministic, TensorFlow has no clock."""
        if self.is_in_graph:
            return
        self.is_in_graph = True
        with tf.device("CPU:0"):
            with tf.control_dependencies(sent):
                # Else it would come after every stateful op so far, as some all-reduces are.
                started = tf_hooks.always_run(tf.timestamp())
            # The all-reduce does not wait for the first reading, and on a busy machine may beat it.
            with tf.control_dependencies([started, *received]):
                self._seconds.assign(tf.timestamp() - started)

    def last_seconds(self) -> float:
        return float(self._seconds.numpy())


@dataclasses.dataclass(frozen=True)
class _Step:
    examples: int
    input_seconds: float
    all_reduce_seconds: float


class StepTimes(Observer):
    """The chief writes a `Timing` once it has seen enough steps.

    `is_fed_between_steps` is for `api.fit`, whose workers then wait for the script's next batch.
    """

    def __init__(
        self,
        request: Request,
        settings: Settings,
        process_group: ProcessGroup,
        is_fed_between_steps: bool,
    ) -> None:
        self._is_fed_between_steps = is_fed_between_steps
        self._request = request
        self._process_group = process_group
        self._clock = AllReduceClock()
        self._has_clock = process_group.num_replicas > 1 and not settings.deterministic
        self._first_step_ended: float | None = None
        self._last_step_ended: float | None = None
        self._steps: list[_Step] = []
        self._seconds = 0.0  # Each counts from the end of the step before.
        self._is_done = not process_group.is_chief

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        yield
        self._finish()  # The run may be shorter than the request.

    def on_all_reduce(self, sent: Sequence[tf.Tensor], received: Sequence[tf.Tensor]) -> None:
        if self._has_clock:
            self._clock.watch(sent, received)

    def on_graph(self, graph: tf.Graph) -> None:
        self._clock.is_in_graph = False  # Another shape of batch may have another graph.

    def must_know_now(self, number: int) -> bool:
        return False

    def on_pause(self) -> None:
        self._last_step_ended = None  # Evaluating and saving are no part of a step.

    def after_step(self, report: StepReport) -> None:
        now = time.time()
        before, self._last_step_ended = self._last_step_ended, now
        self._first_step_ended = self._first_step_ended or now
        if self._is_done or before is None or report.number <= _WARM_UP_STEPS:
            return
        waited = report.input_seconds
        if self._is_fed_between_steps:
            waited += now - before - report.seconds
        examples = int(report.sums.examples)
        self._steps.append(_Step(examples, waited, self._clock.last_seconds()))
        self._seconds += now - before
        if self._seconds >= self._request.seconds and self._finish():
            self._process_group.watchdog.stop_requested = True

    def _finish(self) -> bool:
        """Writes the timing if there are enough steps for one, and returns whether it has."""
        if self._is_done or len(self._steps) < _LEAST_STEPS:
            return False
        self._is_done = True
        steps, seconds = self._steps, self._seconds
        all_reduce_part = sum(step.all_reduce_seconds for step in steps) / seconds
        is_unknown = self._process_group.num_replicas > 1 and not self._has_clock
        timing = Timing(
            device=self._process_group.device_type,
            replicas=self._process_group.num_replicas,
            batch_size=max(step.examples for step in steps),
            first_step_seconds=(self._first_step_ended or 0) - self._request.started,
            examples_per_second=sum(step.examples for step in steps) / seconds,
            input_part=max(sum(step.input_seconds for step in steps) / seconds, 0),
            all_reduce_part=None if is_unknown else all_reduce_part,
        )
        files.write_json(Path(self._request.path), vars(timing))
        return True
