"""The command line's job from Python. docs/api.md has examples.

`fit`, `evaluate` and `predict` do what a Keras model's own methods do, on every strategy.
`supervised` makes a task from a Keras model, a loss and data. `run` does what a command does with
any task, and `main` gives a script that command line.
"""

import os

from official.api.keras_calls import evaluate, fit, predict
from official.api.running import main, run
from official.api.supervised_task import supervised

__all__ = ["evaluate", "fit", "main", "predict", "run", "supervised"]

# Or the caller's first op would take all of a GPU's memory, and leave none for the workers.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
