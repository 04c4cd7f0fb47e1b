"""The command line's job from Python. docs/api.md has examples.

`supervised` makes a task from a Keras model, a loss and data. `run` does what a command does with
any task, and `main` gives a script that command line.
"""

from official.api.running import main, run
from official.api.supervised_task import supervised

__all__ = ["main", "run", "supervised"]
