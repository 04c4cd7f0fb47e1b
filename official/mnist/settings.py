"""The MNIST model's flags. Their defaults are its recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from official.datasets import MNIST_MIRRORS, mnist_folder
from official.errors import UserError
from official.training import AveragingFlags, MirrorFlags, command_flag, flag


@dataclasses.dataclass(frozen=True, kw_only=True)
class MnistSettings(AveragingFlags, MirrorFlags):
    """MNIST"""  # The heading of these flags in --help.

    model = "mnist"  # A run records this name, and only a model of that name may resume it.

    # A run remembers a `flag` when it resumes. A `command_flag` holds for one command.
    dropout: float = flag(0.4, "The rate of dropout before the last layer.", least=0, below=1)
    augment: bool = flag(True, "Augments training images. --noaugment overrides --shift.")
    shift: int = flag(2, "Moves training images by up to this many pixels.", least=0, below=28)
    download: bool = command_flag(False, "Fetches MNIST into --data_dir, or else the cache folder.")
    download_url: tuple[str, ...] = command_flag(MNIST_MIRRORS, "The mirrors for --download.")

    # These are new defaults for flags that every model has.
    train_epochs: int = 5
    learning_rate: float = 2e-3
    warmup_epochs: float = 0.2

    @classmethod
    def recipe_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the defaults that depend on other flags.

        Args:
            given: The flags on the command line, by name. They override these defaults.
        """
        if given.get("download"):
            return {"data_dir": str(mnist_folder())}
        return {}

    @property
    def recipe_micro_batch_size(self) -> int:
        # Each micro-batch costs several passes over the dense layer's 3 million weights, so few
        # large ones are faster than many small ones.
        return 64

    @property
    def gpu_micro_batch_size(self) -> int:
        return 8192

    def check(self) -> None:
        super().check()
        # With --download, `recipe_for` gives a new run a data_dir. A resumed run keeps its own.
        resumes_on_embedded_digits = self.download and not self.data_dir
        if resumes_on_embedded_digits:
            raise UserError(
                "This run trains on the embedded digits.", advice="Use a new --model_dir."
            )
