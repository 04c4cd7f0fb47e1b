"""A run's `results.json`."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from official import files
from official.outputs import captions, console
from official.run import scores

FORMAT_VERSION = 1
_MOST_ROWS_SHOWN = 256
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
    eval_data: str | None = None  # The count and the digest of those examples.
    trained_on_eval: bool | None = False  # None if that is not known.
    chosen_on_eval: bool = False  # As the best checkpoint, or by stopping early.

    def write(
        self,
        path: Path,
        pictures: Mapping[str, Image.Image] | None = None,
        tables: Mapping[str, bytes] | None = None,
    ) -> None:
        """Writes the file with its pictures and CSV tables, and logs its main parts."""
        caveat = scores.caveat(self.trained_on_eval, self.chosen_on_eval)
        remark = f"Scores: {caveat}" if caveat and self.eval else ""
        ending = path.stem.removeprefix("results")  # Such as "_best".
        named = {f"{name}{ending}.png": picture for name, picture in (pictures or {}).items()}
        named_tables = {f"{name}{ending}.csv": table for name, table in (tables or {}).items()}
        with files.publishing(path.parent) as staged, files.writing(path):
            for name, picture in named.items():
                (captions.add(picture, remark) if remark else picture).save(staged / name)
            for name, table in named_tables.items():
                (staged / name).write_bytes(table)
            content = {"format_version": FORMAT_VERSION, **vars(self)}
            (staged / path.name).write_bytes(files.as_json(content))
        _log_table((self.eval or {}).get("per_class"))
        if remark:
            log.info(remark)
        for name in [*named, *named_tables]:
            log.info(f"See also {path.with_name(name)}")
        log.info(f"Weights {self.weights_sha256[:16]}; results are in {path}")


def _log_table(per_class: Any) -> None:
    """A task's summary may hold anything, and only a row of metrics for each class is shown."""
    rows = per_class.values() if isinstance(per_class, Mapping) else ()
    if 0 < len(rows) <= _MOST_ROWS_SHOWN and all(isinstance(row, Mapping) for row in rows):
        log.info(console.table(per_class))
