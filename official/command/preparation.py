"""Gets a job ready for its mode: the data, the model with its weights, and the folder's lock."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import keras

from official import files
from official.command.data import loading, summary
from official.command.data.loading import LoadedData
from official.command.job import Job
from official.engine.optimizer import Optimizer
from official.engine.state import State
from official.errors import UserError
from official.outputs.console import Console
from official.run import model_dir
from official.run.checkpoints import Checkpoints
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
        console.begin(summary.describe(loaded))
        yield Prepared(task, state, loaded, is_saved)


def build(job: Job, data: Data) -> tuple[Task[Any], State]:
    """Makes the model on every replica, and the optimizer if the job trains."""
    settings = job.settings
    keras.backend.clear_session(free_memory=False)  # Layers get the same names every time.
    keras.utils.set_random_seed(settings.seed)
    keras.config.set_dtype_policy(DTYPE_POLICIES[settings.dtype])
    with job.process_group.watchdog.patient(), job.process_group.strategy.scope():
        task = job.task_class(settings, data)
        optimizer = Optimizer(task) if settings.mode == "train" else None
    loads_average = optimizer is None and settings.weight_average_decay > 0
    return task, State(task.model, optimizer, loads_average=loads_average)


def restore(job: Job, task: Task[Any], state: State, carried: State | None = None) -> bool:
    """Gives every worker the same `state`, and returns whether it came from a checkpoint.

    `carried` is what this worker had reached before an elastic job changed. All start from the
    worker that got furthest or, if none carries a state, from the chief's files.
    """
    process_group, trains = job.process_group, job.settings.mode == "train"
    steps = process_group.gather(carried.progress.step if carried else -1)
    furthest = steps.index(max(steps))

    def load() -> None:
        if process_group.index != furthest:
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

    process_group.together(load)
    state.broadcast(process_group, furthest)
    is_carried = max(steps) >= 0
    return job.config is not None and not is_carried


def lock(job: Job, stack: contextlib.ExitStack) -> None:
    """Has the chief keep other runs out of the folder, until `stack` closes."""

    def finish_uploads() -> None:
        with job.process_group.watchdog.patient():
            files.finish_uploads(job.folder)

    def take() -> None:
        stack.enter_context(model_dir.locked(job.folder))
        stack.callback(finish_uploads)
        if job.config is None and Checkpoints(job.folder).steps():
            raise UserError(
                f"Another run has just saved into {job.folder}.", advice="Start again to resume it."
            )

    if job.outputs == job.folder:  # Else the run is only read.
        job.process_group.on_chief(take)


def describe_weights(job: Job, state: State) -> str:
    origin = f"{job.folder} at step {state.progress.step}" if job.config else "pretrained"
    return f"Weights: {origin}"


def _check_has_weights(job: Job) -> None:
    if job.settings.needs_weights and not (job.config or job.settings.starts_pretrained):
        raise UserError(f"{job.folder} holds no trained run.", advice="Check --model_dir.")
