"""`official.training.cli` is now `official.command.cli`."""

from official.command.cli import TaskLoader, main, run
from official.command.process import READ_AT_IMPORT

__all__ = ["READ_AT_IMPORT", "TaskLoader", "main", "run"]
