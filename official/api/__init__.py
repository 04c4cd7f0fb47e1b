"""The command line's job from Python. docs/api.md has examples.

`fit`, `evaluate` and `predict` do what a Keras model's own methods do, on every strategy.
`supervised` makes a task from a Keras model, a loss and data. `run` does what a command does with
any task, and `main` gives a script that command line. `load` gives a trained model to predict with.
"""

import os

from official.command import process

process.load_tensorflow_quietly()

from official.api.keras_calls import evaluate, fit, predict  # noqa: E402
from official.api.predictor import Predictor, load  # noqa: E402
from official.api.running import main, run  # noqa: E402
from official.api.supervised_task import supervised  # noqa: E402

__all__ = ["Predictor", "evaluate", "fit", "load", "main", "predict", "run", "supervised"]

# Or the caller's first op would take all of a GPU's memory, and leave none for the workers.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
