"""Which of our flags a call takes as keywords. Keras's own arguments give the recipe."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from official.command import flags
from official.command.process import FIT_FLAGS_VARIABLE
from official.errors import UserError
from official.training.settings import Hardware, Settings

_HARDWARE = {field.name for field in dataclasses.fields(Hardware)} - {"max_restarts"}
FOR_INFERENCE = _HARDWARE | {"deterministic", "portable", "seed"}
FOR_TRAINING = FOR_INFERENCE | {
    *("enable_xla", "fp16_compression", "max_train_steps", "profile_steps", "audit"),
    *("model_dir", "checkpoint_every_steps", "checkpoint_every_seconds", "keep_checkpoints"),
    "follow_links",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitSettings(Settings):
    """A Keras model"""

    model = "keras"

    def check(self) -> None:
        super().check()
        if (self.audit or self.profile_steps) and not self.model_dir:
            raise UserError("audit and profile_steps write files. Give a model_dir.")


def parse(keywords: Mapping[str, Any], allowed: set[str]) -> dict[str, Any]:
    """Returns the flags that were given, checked as the command line's are."""
    if unknown := sorted(keywords.keys() - allowed):
        raise UserError(
            f"There is no argument {unknown[0]!r}. The optimizer and the dtype are the model's "
            f"own. Besides Keras's arguments, this takes: {', '.join(sorted(allowed))}."
        )
    given = {name: value for name, value in keywords.items() if value is not None}
    return flags.parse(FitSettings, [f"--{name}={flags.show(given[name])}" for name in given])


def under_verifier(given: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces the script's layout and folder by the verifier's."""
    layout = _HARDWARE - {"micro_batch_size"}
    kept = {name: value for name, value in given.items() if name not in layout}
    return kept | flags.parse(FitSettings, json.loads(os.environ[FIT_FLAGS_VARIABLE]))
