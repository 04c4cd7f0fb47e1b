"""The U-Net's flags. Their defaults are its recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from official.errors import UserError
from official.training.optional_flags import ImageFileFlags
from official.training.settings import fixed_flag, flag

SCENES_RECIPE = {
    "depth": 3,
    "crop_size": 64,
    "batch_size": 16,
    "train_epochs": 3,
    "epochs_between_evals": 1,
    "warmup_epochs": 0.2,
    "flip": "none",
    "elastic": 0.0,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class UNetSettings(ImageFileFlags):
    """U-Net (the embedded scenes bring smaller defaults)"""

    model = "unet"

    depth: int = fixed_flag(4, "How often the image is halved.", least=1, below=8)
    base_filters: int = fixed_flag(16, "The first level's width; the paper has 64.", least=2)
    num_classes: int | None = fixed_flag(None, "By default, from the masks.", least=2, below=256)
    ignore_label: int | None = fixed_flag(
        None, "A mask value that counts nowhere; -1 is none. By default 255, if it is no class."
    )
    class_weights: tuple[float, ...] = flag((), "A weight for each class in the cross-entropy.")
    dice_weight: float = flag(1.0, "The weight of the soft Dice loss.", least=0)
    crop_size: int = flag(128, "The side of the squares that training cuts out.", least=8)
    flip: Literal["none", "horizontal", "both"] = flag("horizontal", "How crops may be mirrored.")
    rotation: float = flag(10.0, "The largest rotation, in degrees.", least=0)
    elastic: float = flag(2.0, "The typical elastic displacement, in pixels.", least=0)
    intensity: float = flag(0.1, "The largest change of contrast and brightness.", least=0, below=1)
    tile_size: int = flag(768, "Larger images are evaluated in tiles of this side.", least=8)

    batch_size: int = 4
    train_epochs: int = 200
    epochs_between_evals: int = 50
    learning_rate: float = 2e-3
    warmup_epochs: float = 3.0
    clip_norm: float = 1.0

    @classmethod
    def recipe_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        return {} if given.get("data_dir") or given.get("use_synthetic_data") else SCENES_RECIPE

    @property
    def recipe_micro_batch_size(self) -> int:
        # Each micro-batch centres all kernels, so larger ones are faster. But --deterministic has
        # one size in every layout, and needs enough of them for many replicas.
        side = 128 if self.deterministic else 256
        return max(1, side**2 // self.crop_size**2)

    def check(self) -> None:
        super().check()
        if not all(weight >= 0 for weight in self.class_weights):
            raise UserError("--class_weights must not be negative.")
