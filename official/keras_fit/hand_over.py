"""In a cluster, the chief's script hands the outcome of a call to the other hosts' scripts."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official import errors
from official.distribute.layout import Layout
from official.distribute.watchdog import Watchdog
from official.errors import Stopped, UserError
from official.keras_fit import batches, own_rows, pool
from official.keras_fit.driver import Driver
from official.keras_fit.epochs import Data
from official.keras_fit.inventory import Inventory
from official.keras_fit.pool import WorkerPool
from official.keras_fit.settings import FitSettings
from official.keras_fit.tracing import Purpose


def end(
    driver: Driver, workers: WorkerPool | None, result: Any, stop: Stopped | None = None
) -> None:
    """Sends the workers away, with what their own scripts are to return or raise."""
    if workers is None or not workers.members:
        return
    for_scripts = {}
    everyone = range(len(workers.members))
    if not all(map(workers.is_child, everyone)):
        for_scripts = {
            "outlines": {
                name: batches.outline_of(each.first) for name, each in driver.data.items()
            },
            "values": {
                name: np.asarray(v.numpy()) for name, v in driver.inventory.variables.items()
            },
            "result": result,
            "stop": stop and errors.to_json(stop),
        }
    for worker in everyone:
        content = {} if workers.is_child(worker) else for_scripts
        workers.tell_one(worker, verb="end", **content)


def follow(
    model: keras.Model, data: Mapping[Purpose, Data], layout: Layout, settings: FitSettings
) -> Any:
    """Starts this host's worker, and gives the model the chief's values at the end."""
    with pool.started(layout, settings) as workers:
        workers.sources = own_rows.for_workers(own_rows.with_copies(data, settings.deterministic))
        workers.assemble(next(iter(data)), settings)
        signals = Watchdog()
        with signals.stopping_gracefully():
            while not workers.connections[0].has_message(seconds=0.1):
                if signals.stop_requested:
                    signals.stop_requested = False
                    workers.request_stop()
        [ending] = workers.answers()

    first_batches = {name: batches.blank_batch(each) for name, each in ending["outlines"].items()}
    unused_state = tf.Variable([0, 0], dtype=tf.int64)
    variables, values = Inventory(model, first_batches, unused_state).variables, ending["values"]
    if {n: tuple(v.shape) for n, v in variables.items()} != {n: v.shape for n, v in values.items()}:
        raise UserError(
            "This script has built another model than the chief's.", advice="Run the same one."
        )
    for name, variable in variables.items():
        variable.assign(values[name])
    if ending["stop"]:
        raise errors.from_json(ending["stop"])
    return ending["result"]
