"""Elastic Horovod: the job is done again by a new process group whenever a worker leaves or joins.

Nothing is copied to commit a step. A worker updates its weights only after the all-reduce has
succeeded, so what it holds is always the state after some whole step, and the new group starts from
the worker that got furthest.
"""

import os
from collections.abc import Callable
from typing import TypeVar

import horovod.tensorflow as hvd
import tensorflow as tf
from horovod.common import elastic

from official.distribute import self_check
from official.distribute.cluster import bypass_proxies
from official.distribute.process_group import ProcessGroup
from official.distribute.watchdog import Watchdog

T = TypeVar("T")


class _Membership(elastic.State):
    """Hears from `horovodrun` when the hosts change. It holds no state of the job's."""

    process_group: ProcessGroup

    def __init__(self) -> None:
        super().__init__(lambda value: self.process_group.gather(value)[0], hvd.rank)

    def restore(self) -> None:
        pass

    def sync(self) -> None:
        pass


def run(
    job: Callable[[ProcessGroup], T], strategy: tf.distribute.Strategy, watchdog: Watchdog
) -> T:
    """Calls `job` with each process group in turn, until one finishes it."""

    def attempt(membership: _Membership) -> T:
        membership.process_group = process_group = ProcessGroup(strategy, watchdog)
        process_group.between_steps = membership.check_host_updates
        try:
            self_check.check_sharing(process_group)
            return job(process_group)
        except tf.errors.OpError as error:
            if "Horovod" in error.message:  # A peer is lost.
                raise elastic.HorovodInternalError(error) from None
            raise

    def regroup() -> None:
        with watchdog.waiting():  # horovodrun bounds this, with --elastic-timeout.
            hvd.shutdown()
            hvd.init()

    bypass_proxies("no_proxy", [os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]])
    watchdog.watch_self()
    return elastic.run_fn(attempt, regroup)(_Membership())
