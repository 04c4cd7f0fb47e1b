"""The command line's job from Python. docs/api.md has examples.

`supervised` makes a task from a Keras model, a loss and data. `run` does what a command does with
any task, and `main` gives a script that command line.
"""

import os

from official.api.running import main, run
from official.api.supervised_task import supervised

__all__ = ["main", "run", "supervised"]

# Or the caller's first op would take all of a GPU's memory, and leave none for the workers.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
