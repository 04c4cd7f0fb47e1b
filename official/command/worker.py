"""The life of a worker: join the process group, do the job, and leave without keeping anyone."""

import dataclasses
import logging
import shlex
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from official import errors, files
from official.command import modes, preparation, tuning
from official.command.data import bad_examples, inspection, loading, summary
from official.command.job import Job, agree_on_job
from official.command.process import QUIET_START, NeedsRestart
from official.distribute import devices, exits, last_save
from official.distribute.assembly import assemble
from official.distribute.layout import Layout
from official.distribute.process_group import ProcessGroup
from official.distribute.watchdog import Watchdog
from official.engine.observers.observer import Observer
from official.engine.state import State
from official.errors import RunError, Stopped, UserError
from official.outputs.console import Console
from official.training.settings import Settings
from official.training.task import Task
from official.utils.misc.distribution_utils import get_distribution_strategy

log = logging.getLogger(__name__)

_SECONDS_TO_COMPILE_KERNELS = 3600


@dataclasses.dataclass
class Handover:
    """What a worker takes from one elastic process group to the next."""

    state: State | None = None


def work(
    task_class: type[Task[Any]],
    settings: Settings,
    given: Mapping[str, Any],
    layout: Layout,
    screen: Console,
    command: Sequence[str],
    observers: Sequence[Observer] = (),
) -> dict[str, Any]:
    """Returns the job's results. Raises a `RunError` only if no peer is left waiting.

    Args:
        task_class: The model's task.
        settings: The settings as this worker sees them, before it hears from the chief.
        given: The flags of the command.
        layout: The strategy and the cluster.
        screen: Where the chief prints.
        command: The command line, for the advice on how to resume.
        observers: They watch the training loop.
    """
    parallel_micro_batches = tuning.configure_tensorflow(settings, layout)
    handover = Handover()

    def do_job(process_group: ProcessGroup) -> dict[str, Any]:
        screen.muted = not process_group.is_chief
        job = agree_on_job(
            task_class, settings, given, layout, process_group, parallel_micro_batches
        )
        try:
            return run_job(job, screen, handover, observers) | {
                "model_dir": files.as_given(job.folder)
            }
        except Stopped as stop:
            again = [word for word in command if word != QUIET_START]
            if not settings.model_dir:
                again += ["--model_dir", str(job.folder)]
            stop.advice = f"To go on:\n  {shlex.join(again)}"
            raise

    return in_process_group(do_job, settings, layout)


def run_job(
    job: Job, console: Console, handover: Handover, observers: Sequence[Observer] = ()
) -> dict[str, Any]:
    """Prepares the job for its mode, does that, and returns what it wrote as JSON."""
    match job.settings.mode:
        case "train":
            try:
                with preparation.with_data(job, console, handover.state) as prepared:
                    handover.state = prepared.state
                    return vars(modes.train(job, prepared, observers))
            except UserError as error:
                if job.config or (handover.state and handover.state.progress.step):
                    bad_examples.advise_for_resuming(error, job.settings)
                raise
        case "eval":
            with preparation.with_data(job, console) as prepared:
                return vars(modes.evaluate(job, prepared))
        case "predict":
            task = preparation.for_inference(job, console)
            return {"predictions": modes.predict(task, job.outputs)}
        case "export":
            task = preparation.for_inference(job, console)
            return {"export_dir": files.as_given(modes.export(task))}
        case "inspect":
            loaded = loading.load_data(job)
            console.begin(summary.describe(loaded))
            return inspection.inspect(job, loaded)


def in_process_group(
    do_job: Callable[[ProcessGroup], dict[str, Any]], settings: Settings, layout: Layout
) -> dict[str, Any]:
    """Calls `do_job` with the process group of `layout`, or with each of an elastic job."""
    watchdog = Watchdog(settings.peer_timeout, _slow_start(layout))

    def make_strategy() -> tf.distribute.Strategy:
        return get_distribution_strategy(
            layout.strategy,
            layout.num_gpus,
            settings.all_reduce_alg,
            settings.num_packs,
            cpu_fallback=settings.cpu_fallback,
            cluster=layout.cluster,
        )

    if layout.cluster.is_elastic:
        from official.distribute import elastic

        return elastic.run(do_job, make_strategy(), watchdog)
    try:
        results = do_job(assemble(make_strategy, layout.cluster, watchdog, settings.heartbeat_port))
    except NeedsRestart:
        watchdog.finish()
        if layout.cluster.is_horovod:
            from official.distribute import horovod_strategy

            horovod_strategy.leave()
        raise
    except BaseException as error:
        if layout.cluster.size == 1:
            raise
        if not (isinstance(error, RunError) and error.on_every_worker):
            watchdog.abort(_explain(error, layout))
        # horovodrun and mpirun show all ranks on one terminal, and end them when one exits.
        if layout.cluster.index == 0 or not layout.cluster.is_horovod:
            exits.announce(error)
        error.already_shown = True
        watchdog.finish()
        raise
    watchdog.finish()
    return results


def _slow_start(layout: Layout) -> float:
    """The seconds that this worker's cards may need before they can work at all."""
    if not (devices.uses_gpu(layout) and devices.must_compile_kernels()):
        return 0
    log.warning(
        "This TensorFlow has no kernels for so new a card. The driver compiles them once, which "
        "may take 30 minutes or more. For the first hour, no worker is given up as stuck."
    )
    return _SECONDS_TO_COMPILE_KERNELS


def _explain(error: BaseException, layout: Layout) -> RunError:
    if isinstance(error, RunError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return errors.stopped_without_saving()
    if isinstance(error, tf.errors.OpError):
        # If a peer is lost, a collective fails first, but the watchdog knows which peer it was.
        time.sleep(last_save.SECONDS_TO_NAME_A_LOST_PEER)
    trace = "".join(traceback.format_exception(error))
    return RunError(f"Worker {layout.cluster.index} failed:\n{trace}")
