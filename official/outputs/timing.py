"""What `official.compare --layouts` asks of a run, and what the run answers."""

import dataclasses

VARIABLE = "SAMESTEP_TIMING"  # It holds a `Request` as JSON.


@dataclasses.dataclass(frozen=True)
class Request:
    path: str  # Where to write the `Timing`.
    started: float  # When the command was started, by `time.time`.
    seconds: float  # How long to time steps for.


@dataclasses.dataclass(frozen=True)
class Timing:
    device: str
    replicas: int
    batch_size: int
    first_step_seconds: float  # From the command's start.
    examples_per_second: float
    input_part: float  # The part of the time in which the chief waited for its examples.
    all_reduce_part: float | None  # None under --deterministic.
