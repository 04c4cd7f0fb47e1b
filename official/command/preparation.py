"""Gets a job ready for its mode: the data, the model with its weights, and the folder's lock."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras

from official.command import inspection, loading
from official.command.job import Job
from official.command.loading import LoadedData
from official.errors import UserError
from official.outputs import model_dir
from official.outputs.checkpoints import Checkpoints
from official.outputs.console import Console
from official.training.optimizer import Optimizer
from official.training.state import State
from official.training.task import Data, Task

DTYPE_POLICIES = {"fp32": "float32", "bf16": "mixed_bfloat16", "fp16": "mixed_float16"}


@dataclasses.dataclass(frozen=True)
class Prepared:
    """What training and evaluation start from."""

    task: Task[Any]
    state: State
    loaded: LoadedData
    is_saved: bool  # Whether `state` came from a checkpoint.


def for_inference(job: Job, console: Console) -> Task[Any]:
    """Returns the task with its weights. Of the data it has only the facts."""
    _check_has_weights(job)
    task, state = build(job, Data(facts=loading.known_facts(job) or {}))
    restore(job, task, state)
    console.begin(describe_weights(job, state))
    return task


@contextlib.contextmanager
def with_data(job: Job, console: Console, carried: State | None = None) -> Iterator[Prepared]:
    """Holds the folder's lock meanwhile. `carried` is as for `restore`."""
    _check_has_weights(job)
    loaded = loading.load_data(job)
    task, state = build(job, loaded.data)
    with contextlib.ExitStack() as stack:
        if job.config:  # Another run must not prune the checkpoint that is being read.
            lock(job, stack)
        is_saved = restore(job, task, state, carried)
        if not job.config:  # Only now, so that wrong pretrained weights leave no folder behind.
            lock(job, stack)
        console.begin(inspection.first_lines(loaded))
        yield Prepared(task, state, loaded, is_saved)


def build(job: Job, data: Data) -> tuple[Task[Any], State]:
    """Makes the model on every replica, and the optimizer if the job trains."""
    settings = job.settings
    keras.backend.clear_session(free_memory=False)  # Layers get the same names every time.
    keras.utils.set_random_seed(settings.seed)
    keras.config.set_dtype_policy(DTYPE_POLICIES[settings.dtype])
    with job.team.watchdog.patient(), job.team.strategy.scope():
        task = job.task_class(settings, data)
        optimizer = Optimizer(task) if settings.mode == "train" else None
    loads_average = optimizer is None and settings.weight_average_decay > 0
    return task, State(task.model, optimizer, loads_average=loads_average)


def restore(job: Job, task: Task[Any], state: State, carried: State | None = None) -> bool:
    """Gives every worker the same `state`, and returns whether it came from a checkpoint.

    `carried` is what this worker had reached before its elastic team changed. All start from the
    worker that got furthest or, if none carries a state, from the chief's files.
    """
    team, trains = job.team, job.settings.mode == "train"
    steps = team.gather(carried.progress.step if carried else -1)
    furthest = steps.index(max(steps))

    def load() -> None:
        if team.index != furthest:
            return
        if carried:
            state.load(carried.to_bytes())
        elif job.config:
            checkpoints = Checkpoints(job.folder)
            content = checkpoints.read(job.settings.checkpoint, falls_back=trains)
            state.load(content, str(checkpoints.last_read))
        else:
            task.load_pretrained()
            if state.average:
                state.average.restart()

    team.together(load)
    state.share(team, furthest)
    is_carried = max(steps) >= 0
    return job.config is not None and not is_carried


def lock(job: Job, stack: contextlib.ExitStack) -> None:
    """Has the chief keep other runs out of the folder, until `stack` closes."""

    def take() -> None:
        stack.enter_context(model_dir.locked(job.folder))
        if job.config is None and Checkpoints(job.folder).steps():
            raise UserError(
                f"Another run has just saved into {job.folder}. Start again to resume it."
            )

    if job.outputs == job.folder:  # Else the run is only read.
        job.team.on_chief(take)


def describe_weights(job: Job, state: State) -> str:
    origin = f"{job.folder} at step {state.progress.step}" if job.config else "pretrained"
    return f"Weights: {origin}"


def _check_has_weights(job: Job) -> None:
    if job.settings.needs_weights and not (job.config or job.settings.starts_pretrained):
        raise UserError(f"{job.folder} holds no trained run. Check --model_dir.")
