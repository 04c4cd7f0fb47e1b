"""A run's `results.json`."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from official import files
from official.outputs import console

FORMAT_VERSION = 1
_MOST_ROWS_SHOWN = 256
_MOST_MISTAKES_SHOWN = 3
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

    def write(self, path: Path, pictures: Mapping[str, Image.Image] | None = None) -> None:
        write_json(path, vars(self), pictures)


def write_json(
    path: Path, results: Mapping[str, Any], pictures: Mapping[str, Image.Image] | None = None
) -> None:
    """Writes the fields of a `Results` with its pictures, and logs its tables."""
    ending = path.stem.removeprefix("results")  # Such as "_best".
    named = {f"{name}{ending}.png": picture for name, picture in (pictures or {}).items()}
    with files.publishing(path.parent) as staged, files.writing(path):
        for name, picture in named.items():
            picture.save(staged / name)
        (staged / path.name).write_bytes(
            files.as_json({"format_version": FORMAT_VERSION, **results})
        )
    _log_tables(results["eval"] or {})
    for name in named:
        log.info(f"See also {path.with_name(name)}")
    log.info(f"Weights {results['weights_sha256'][:16]}; results are in {path}")


def _log_tables(evaluation: Mapping[str, Any]) -> None:
    per_class = evaluation.get("per_class") or {}
    if 0 < len(per_class) <= _MOST_ROWS_SHOWN:
        log.info(console.table(per_class))
    for mistake in evaluation.get("worst_mistakes", [])[:_MOST_MISTAKES_SHOWN]:
        log.info(
            "{file} is {label}, but was taken for {predicted} ({probability:.1%}).".format(
                **mistake
            )
        )
