"""`official.training.serving` is now part of `official.command.modes`."""

from official.command.modes import export, log, predict

__all__ = ["export", "log", "predict"]
