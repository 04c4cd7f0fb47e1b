"""Stopping and disagreeing, in the launches of two and three processes."""

import os
from unittest import mock

import numpy as np

from official.errors import RunError
from official.run.checkpoints import Checkpoints
from tests.support import layouts
from tests.support.toy import regression, source, toy

TWELVE_STEPS = "--deterministic -te 3 -lr 0.1 --optimizer adam --lr_schedule cosine"
STOPS = (4, 6, 8)


def squares():
    return toy(regression, source(x=np.arange(15) ** 2), source(x=[1, 2]))


def observe(series):
    if series.name == layouts.STOPS:
        for stop in STOPS:
            series.job(squares(), f"../stopped{stop}", TWELVE_STEPS, "--max_train_steps", stop)
        return {"early_stopping": early_stopping(series), "refusals": refusals(series)}
    if series.name == layouts.FINISHES:
        newest = Checkpoints(series.folder / "../stopped8").path(8)
        series.process_group.on_chief(lambda: newest.write_bytes(newest.read_bytes()[:-9]))
        return {
            "resumed": [series.job(squares(), f"../stopped{stop}", TWELVE_STEPS) for stop in STOPS]
        }
    return {}


def early_stopping(series):
    """As w rises, so does the loss of the chief's example, and the other's falls faster."""
    classes = toy(lambda model, batch: batch["x"] * model.w, source(x=[-1]), source(x=[1, -3]))
    return series.job(classes, "early", "-te 5 --early_stopping_patience 1")["step"]


def refusals(series):
    def drift(task):
        """Runs on the chief alone, between the last step and its save."""
        task.model.w.assign_add(1.0)
        return {}

    index, messages = series.process_group.index, []
    for classes, flags in (
        (squares(), f"-lr {index + 1}"),
        (toy(regression, source(x=range(3 + index))), ""),
        (toy(regression, source(x=[1]), source(x=[1]), pictures=drift), ""),
        (squares(), "--deterministic"),
    ):
        switches = {"ONEDNN_MAX_CPU_ISA": "AVX2"} if index else {}  # Too late to take effect.
        try:
            with mock.patch.dict(os.environ, switches):
                series.job(classes, f"refused{len(messages)}", flags)
        except RunError as error:
            messages.append(series.process_group.gather(str(error)))
    return messages
