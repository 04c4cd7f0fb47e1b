"""The MNIST model's flags. Their defaults are its recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from official import files
from official.errors import UserError
from official.training.settings import Settings, command_flag, flag

MIRRORS = (
    "https://storage.googleapis.com/cvdf-datasets/mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MnistSettings(Settings):
    """MNIST"""

    model = "mnist"

    dropout: float = flag(0.4, "The rate of dropout before the last layer.", least=0, below=1)
    shift: int = flag(2, "Moves training images by up to this many pixels.", least=0, below=28)
    download: bool = command_flag(False, "Fetches MNIST into --data_dir, or else the cache folder.")
    download_url: tuple[str, ...] = command_flag(MIRRORS, "The mirrors for --download.")

    train_epochs: int = 5
    learning_rate: float = 2e-3
    warmup_epochs: float = 0.2

    @classmethod
    def recipe_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {"data_dir": str(files.cache_folder() / "mnist")} if given.get("download") else {}

    @property
    def recipe_micro_batch_size(self) -> int:
        return 64  # Each micro-batch costs several passes over the dense layer's 3 million weights.

    def check(self) -> None:
        super().check()
        if self.download and not self.data_dir:
            raise UserError("This run trains on the embedded digits. Use a new --model_dir.")
