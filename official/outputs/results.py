"""A run's `results.json`."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from official import files
from official.outputs import console

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Results:
    """The content of `results.json`, for one set of weights."""

    model: str
    strategy: str
    device: str
    num_replicas: int
    step: int
    train_examples_per_second: float | None
    weights_sha256: str
    data: str
    skipped_files: list[str]
    eval: dict[str, Any] | None  # `examples`, `loss`, the metrics, and perhaps `per_class`.

    def write(self, path: Path) -> None:
        write_json(path, vars(self))


def write_json(path: Path, results: Mapping[str, Any]) -> None:
    """Writes the fields of a `Results`, and logs the table for each class if there is one."""
    files.publish_json(path, {"format_version": FORMAT_VERSION, **results})
    if per_class := (results["eval"] or {}).get("per_class"):
        log.info(console.table(per_class))
    log.info(f"Weights {results['weights_sha256'][:16]}; results are in {path}")
