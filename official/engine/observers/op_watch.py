"""Looks in a run's graphs for ops that are not known to be portable."""

import logging
from pathlib import Path
from typing import Any

import tensorflow as tf

from official import files
from official.distribute.process_group import ProcessGroup
from official.engine.observers.observer import Observer
from official.engine.tracing import graphs
from official.errors import UserError
from official.internals import graph_hooks
from official.portable import portable_ops
from official.run import audit_files
from official.training.settings import Settings
from official.training.task import Task

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class OpWatch(Observer):
    """Under --portable it warns of them. Under --audit it lists them in `audit_ops.json`."""

    def __init__(self, settings: Settings, folder: Path, is_chief: bool = True) -> None:
        self._is_portable = settings.portable
        self._path = folder / audit_files.OPS if settings.audit and is_chief else None
        self._found: set[str] = set()

    @classmethod
    def of(cls, task: Task[Any], process_group: ProcessGroup, folder: Path) -> "OpWatch":
        """It has seen the graphs of the task's examples."""
        watch = cls(task.settings, folder, process_group.is_chief)
        for source in filter(None, (task.data.train, task.data.eval)):
            index, key = tf.TensorSpec([], tf.int64), tf.TensorSpec([2], tf.int64)
            watch.on_graph(graphs.trace(source.example, index, key).graph)
        return watch

    def must_know_now(self, number: int) -> bool:
        return False

    def on_graph(self, graph: tf.Graph) -> None:
        names = portable_ops.unknown(graph_hooks.all_nodes(graph))
        if self._is_portable:
            _refuse_unportable(names)
            if new := sorted(names - self._found):
                log.warning(f"These ops are not known to be portable: {', '.join(new)}.")
        self._found |= names
        if self._path:
            replaced = set() if self._is_portable else self._found & portable_ops.REPLACED
            kinds = {"unknown": sorted(self._found - replaced), "replaced": sorted(replaced)}
            files.write_json(self._path, {"format_version": FORMAT_VERSION, **kinds})


def _refuse_unportable(names: set[str]) -> None:
    if found := sorted(names & portable_ops.APPROXIMATE):
        raise UserError(
            f"This model cannot be --portable: its op {found[0]} approximates in another way on "
            "each vendor's processors.",
            advice="Build that part in the task, from the functions of tf.math, and not from a "
            "SavedModel or raw ops. Or give --noportable.",
        )
    if found := sorted(names & portable_ops.UNPORTABLE):
        raise UserError(
            f"This model cannot be --portable: {found[0]} rounds in another way on each kind of "
            "processor.",
            advice="Compute that part in float32 and without XLA, or give --noportable.",
        )
