"""`official.training.console` is now `official.outputs.console`."""

from collections.abc import Mapping
from typing import Any

from official.outputs import console
from official.outputs.console import Console, progress_bar, table

__all__ = ["Console", "describe", "progress_bar", "scalars", "table"]


def scalars(figures: Mapping[str, Any]) -> dict[str, float]:
    return console.scalars(figures)


def describe(figures: Mapping[str, Any]) -> str:
    return console.describe(figures)
