"""`official.training.report` is now `official.outputs.history` and `official.outputs.results`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from official.outputs import history
from official.outputs.results import FORMAT_VERSION, log, write_json

__all__ = ["FORMAT_VERSION", "History", "log", "write_results"]


class History(history.History):
    def record(self, split: str, step: int, figures: Mapping[str, Any]) -> None:
        super().record(split, step, figures)


def write_results(path: Path, results: Mapping[str, Any]) -> None:
    write_json(path, results)
