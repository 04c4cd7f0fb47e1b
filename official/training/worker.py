"""The life of one worker process: join the team, do the job, and leave without keeping anyone."""

import shlex
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from official.distribute import exits
from official.distribute.assembly import assemble
from official.distribute.layout import Layout
from official.distribute.team import Team
from official.distribute.watchdog import Watchdog
from official.errors import RunError, Stopped
from official.training import tuning
from official.training.console import Console
from official.training.job import Job
from official.training.settings import Settings
from official.training.state import State
from official.training.task import Task
from official.utils.misc import distribution_utils

_SECONDS_FOR_A_VERDICT = 2


def work(
    task_class: type[Task[Any]],
    settings: Settings,
    given: Mapping[str, Any],
    layout: Layout,
    screen: Console,
    command: Sequence[str],
) -> dict[str, Any]:
    """Returns the job's results. Raises a `RunError` only if no peer is left waiting."""
    watchdog = Watchdog(settings.peer_timeout)
    side_by_side = tuning.configure_tensorflow(settings, layout)

    def make_strategy() -> tf.distribute.Strategy:
        return distribution_utils.strategy_for(
            layout, settings.all_reduce_alg, settings.num_packs, settings.cpu_fallback
        )

    carried: State | None = None

    def do_job(team: Team) -> dict[str, Any]:
        nonlocal carried
        screen.muted = not team.is_chief
        job = Job(task_class, settings, given, layout, team, side_by_side)
        try:
            return job.run(screen, carried) | {"model_dir": str(job.folder)}
        except Stopped as stop:
            again = [*command, *([] if settings.model_dir else ["--model_dir", str(job.folder)])]
            stop.advise(f":\n  {shlex.join(again)}")
            raise
        finally:
            carried = getattr(job, "state", carried)

    if layout.cluster.is_elastic:
        from official.distribute import elastic

        return elastic.run(do_job, make_strategy(), watchdog)
    try:
        results = do_job(assemble(make_strategy, layout.cluster, watchdog, settings.heartbeat_port))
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


def _explain(error: BaseException, layout: Layout) -> RunError:
    if isinstance(error, RunError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Stopped("Stopped. The last finished checkpoint is whole.")
    if isinstance(error, tf.errors.OpError):
        # If a peer is lost, a collective fails first, but the watchdog knows which peer it was.
        time.sleep(_SECONDS_FOR_A_VERDICT)
    trace = "".join(traceback.format_exception(error))
    return RunError(f"Worker {layout.cluster.index} failed:\n{trace}")
