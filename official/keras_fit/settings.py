"""Which of our flags a call takes as keywords. Keras's own arguments give the recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from official.errors import UserError
from official.settings import flags
from official.training.settings import Hardware, Settings, command_flag

HARDWARE = {field.name for field in dataclasses.fields(Hardware)}
_COMPARED = ("data", "model", "loss", "metrics", "schedule")
FOR_INFERENCE = HARDWARE | {"deterministic", "portable", "seed", "read_threads"}
FOR_TRAINING = FOR_INFERENCE | {
    *("enable_xla", "fp16_compression", "max_train_steps", "profile_steps", "audit"),
    *("model_dir", "checkpoint_every_steps", "checkpoint_every_seconds", "keep_checkpoints"),
    *("follow_links", "assume_same"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitSettings(Settings):
    """A Keras model"""

    model = "keras"

    assume_same: tuple[str, ...] = command_flag((), "What a resume need not show to be the same.")
    read_threads: int = command_flag(
        1, "How many examples of a source each worker reads at once.", least=1, below=1025
    )

    def check(self) -> None:
        super().check()
        if unknown := set(self.assume_same) - set(_COMPARED):
            raise UserError(f"assume_same has {unknown.pop()!r}, but takes only {list(_COMPARED)}.")
        if (self.audit or self.profile_steps) and not self.model_dir:
            raise UserError("audit and profile_steps write files.", advice="Give a model_dir.")


def parse(keywords: Mapping[str, Any], allowed: set[str]) -> dict[str, Any]:
    """Returns the flags that were given, checked as the command line's are."""
    if unknown := sorted(keywords.keys() - allowed):
        raise UserError(
            f"There is no argument {unknown[0]!r}. The optimizer and the dtype are the model's "
            f"own. Besides Keras's arguments, this takes: {', '.join(sorted(allowed))}."
        )
    given = {name: value for name, value in keywords.items() if value is not None}
    return flags.parse(FitSettings, [f"--{name}={flags.show(given[name])}" for name in given])
