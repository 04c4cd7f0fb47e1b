"""What a run prints. The first line names the data, so warnings wait for it."""

import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from official.errors import printable

_MOST_METRICS = 8


class Console(logging.Handler):
    """Prints the package's log above the progress bar. Only the chief's is shown."""

    def __init__(self) -> None:
        super().__init__()
        self.muted = False
        self._held: list[str] | None = []
        self._take_over(logging.getLogger("official"))

    def adopt(self, module: str) -> None:
        """Also prints the log of the package that holds `module`, unless its owner handles that."""
        package = module.rpartition(".")[0] or module
        logger = logging.getLogger(package)
        is_from_earlier_run = any(isinstance(handler, Console) for handler in logger.handlers)
        if is_from_earlier_run or not logger.hasHandlers():
            self._take_over(logger)

    def _take_over(self, logger: logging.Logger) -> None:
        logger.handlers = [self]
        logger.propagate = False
        logger.setLevel(logger.level or logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            self._print(record.getMessage(), sys.stdout)
        elif self._held is None:
            self._print(f"Warning: {record.getMessage()}", sys.stderr)
        else:
            self._held.append(record.getMessage())

    def begin(self, first_line: str) -> None:
        if first_line:
            self._print(first_line, sys.stdout)
        held, self._held = self._held or [], None
        for message in dict.fromkeys(held):
            self._print(f"Warning: {message}", sys.stderr)

    def _print(self, text: str, stream: Any) -> None:
        if not (self.muted or stream is None or getattr(stream, "closed", False)):
            try:
                tqdm.write(printable(text, stream.encoding or "utf-8"), stream)
                stream.flush()
            except OSError:  # Ctrl-C also ends the `tee` behind us. The run must still save.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def progress_bar(label: str, total: int, start: int = 0, shown: bool = True) -> "tqdm[Any]":
    """A bar that counts examples, on a terminal only."""
    return tqdm(
        desc=label,
        total=total,
        initial=start,
        unit="ex",
        leave=False,
        dynamic_ncols=True,
        disable=None if shown else True,
    )


def scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}


def describe(metrics: Mapping[str, Any]) -> str:
    """The loss, its terms if it has several, and the leading metrics, on one line."""
    figures = {name: f"{value:.4f}" for name, value in scalars(metrics).items()}
    figures.pop("examples", None)
    terms = [
        f"{name.removeprefix('loss_')} {figures.pop(name)}"
        for name in list(figures)
        if name.startswith("loss_")
    ]
    if len(terms) > 1 and "loss" in figures:
        figures["loss"] += f" ({', '.join(terms)})"
    return "  ".join([f"{name} {text}" for name, text in figures.items()][:_MOST_METRICS])


def table(rows: Mapping[str, Mapping[str, Any]]) -> str:
    """Lays out metrics for each class. A class with no value is absent from the data."""
    columns = list(next(iter(rows.values()), {}))
    width = max(len(str(label)) for label in ["class", *rows])
    lines = [["class".ljust(width), *(name.rjust(9) for name in columns)]]
    for label, row in rows.items():
        cells = map(_cell, row.values())
        lines.append([str(label).ljust(width), *(cell.rjust(9) for cell in cells)])
    return "\n".join("  ".join(line) for line in lines)


def _cell(value: Any) -> str:
    if value is None:
        return "absent"
    return f"{value:.4f}" if isinstance(value, float) else str(value)
