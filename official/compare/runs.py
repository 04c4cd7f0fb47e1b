"""What a run's folder tells of it. The run may be unfinished, or still training."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from official import files, stored
from official.errors import UserError
from official.outputs import console
from official.outputs.config import RunConfig
from official.run import config, manifest
from official.run.scores import caveat

MAX_BYTES = 1 << 28  # Of each file.


@dataclasses.dataclass(frozen=True)
class Results:
    """The fields of `results.json` that are compared."""

    strategy: str
    device: str
    num_replicas: int
    step: stored.Count
    train_examples_per_second: float | None
    weights_sha256: str
    eval: dict[str, Any] | None
    eval_data: str | None = None
    trained_on_eval: bool | None = False
    chosen_on_eval: bool = False


@dataclasses.dataclass(frozen=True)
class Record:
    """A line of `metrics.jsonl`."""

    split: str
    step: int
    epoch: float
    examples: int  # In training, those since the record before.
    metrics: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Run:
    name: str  # Its folder, as the user gave it.
    config: RunConfig
    results: Results | None
    records: list[Record]

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not files.is_file(folder / config.FILE_NAME):
            raise UserError(
                f"{folder} has no config.json.", advice="Give the --model_dir of each run."
            )
        run_config = config.read_file(folder / config.FILE_NAME, advice="Leave it out.")
        results = _read_results(folder / "results.json")
        return cls(
            files.as_given(folder),
            run_config,
            results,
            list(_read_records(folder / "metrics.jsonl")),
        )

    def curve(self, split: str, metric: str) -> list[Record]:
        return [r for r in self.records if r.split == split and metric in r.metrics]

    @property
    def evaluation(self) -> dict[str, float]:
        """The metrics of the last weights that were evaluated."""
        if results := self.latest_results:
            return _metrics_in(results.eval or {})
        evaluations = self.curve("eval", "loss")
        return evaluations[-1].metrics if evaluations else {}

    @property
    def latest_results(self) -> Results | None:
        """`results`, unless the run has evaluated later weights since."""
        evaluations = self.curve("eval", "loss")
        is_outdated = self.results and evaluations and evaluations[-1].step > self.results.step
        return None if is_outdated else self.results

    @property
    def eval_data(self) -> str | None:
        """The count and the digest of the examples that `evaluation` is of."""
        results = self.latest_results
        return (results and results.eval_data) or self.config.data.eval

    @property
    def caveat(self) -> str:
        """Why the scores of `evaluation` may be too good, or ""."""
        results = self.latest_results
        if results:
            return caveat(results.trained_on_eval, results.chosen_on_eval) if results.eval else ""
        if not (self.evaluation and manifest.exists(Path(self.name))):
            return ""
        return caveat(manifest.read(Path(self.name)).trained_on_eval, False)

    @property
    def step(self) -> int:
        steps = [record.step for record in self.records]
        return max([self.results.step if self.results else 0, *steps])

    def seconds_until(self, step: int) -> float | None:
        """The time in training steps, at the run's last speed."""
        speed = self.results and self.results.train_examples_per_second
        examples = sum(r.examples for r in self.records if r.split == "train" and r.step <= step)
        return examples / speed if speed else None


def _read_results(path: Path) -> Results | None:
    if not (content := _read(path)):
        return None
    try:
        return stored.typed(stored.parse(content), Results, path)
    except ValueError as error:
        raise stored.damaged(path, "", str(error)) from None


def _read_records(path: Path) -> Iterator[Record]:
    """Lines that are no records are skipped, as when a run resumes."""
    for line in _read(path).splitlines():
        with contextlib.suppress(ValueError, OverflowError):
            match stored.parse(line):
                case {
                    "split": str(split),
                    "step": int(step),
                    "epoch": int(epoch) | float(epoch),
                    "examples": int(examples),
                    **others,
                } if 0 <= min(step, examples) <= max(step, examples) < 2**63:
                    yield Record(split, step, float(epoch), examples, _metrics_in(others))


def _metrics_in(fields: dict[Any, Any]) -> dict[str, float]:
    scalars = console.scalars(fields)
    return {k: float(v) for k, v in scalars.items() if k not in ("examples", "learning_rate")}


def _read(path: Path) -> bytes:
    try:
        if not files.is_file(path):
            return b""
        if files.size(path) > MAX_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
        return files.read_bytes(path)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
