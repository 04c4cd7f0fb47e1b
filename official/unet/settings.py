"""The U-Net's flags. Their defaults are its recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from official.errors import UserError
from official.training.optional_flags import ImageFileFlags
from official.training.settings import fixed_flag, flag

# The defaults that differ for the embedded scenes, which are small. Digits must not be mirrored.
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

    model = "unet"  # A run records this name, and only a model of that name may resume it.

    depth: int = fixed_flag(4, "How often the image is halved.", least=1, below=8)
    base_filters: int = fixed_flag(16, "The first level's width; the paper has 64.", least=2)
    images_dir: str | None = flag(None, "The name of the images' folders in --data_dir.")
    masks_dir: str | None = flag(None, "The name of the masks' folders in --data_dir.")
    class_list: str | None = flag(None, "A file that names the classes.", is_path=True)
    num_classes: int | None = fixed_flag(None, "By default, the masks decide.", least=2, below=256)
    ignore_label: int | None = fixed_flag(
        None, "The mask value to ignore; -1 ignores none. By default 255, unless that is a class."
    )
    class_weights: tuple[float, ...] = flag((), "A weight for each class in the cross-entropy.")
    dice_weight: float = flag(1.0, "The weight of the soft Dice loss.", least=0)
    crop_size: int = flag(128, "The side of the squares that training cuts out.", least=8)
    augment: bool = flag(
        True,
        "Applies --flip, --rotation, --elastic and --intensity to the training crops. "
        "--noaugment turns all four off; a crop's place stays random.",
    )
    flip: Literal["none", "horizontal", "both"] = flag("horizontal", "How crops may be mirrored.")
    rotation: float = flag(10.0, "The largest rotation, in degrees.", least=0)
    elastic: float = flag(2.0, "The typical elastic displacement, in pixels.", least=0)
    intensity: float = flag(0.1, "The largest change of contrast and brightness.", least=0, below=1)
    tile_size: int = flag(768, "Larger images are evaluated in tiles of this side.", least=8)

    # The U-Net's defaults for flags that all models have.
    batch_size: int = 4
    train_epochs: int = 200
    epochs_between_evals: int = 50
    learning_rate: float = 2e-3
    warmup_epochs: float = 3.0
    clip_norm: float = 1.0

    @classmethod
    def recipe_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        if given.get("data_dir") or given.get("use_synthetic_data"):
            return {}
        return SCENES_RECIPE

    @property
    def recipe_micro_batch_size(self) -> int:
        # A large micro-batch is faster, because each forward pass centres all kernels anew.
        # Under --deterministic all hardware gets one size, so a small one: more replicas get work.
        pixels_per_micro_batch = 128 * 128 if self.deterministic else 256 * 256
        pixels_per_crop = self.crop_size**2
        return max(1, pixels_per_micro_batch // pixels_per_crop)

    @property
    def gpu_micro_batch_size(self) -> int:
        # Memory grows with the first level's feature maps.
        values_per_crop = self.crop_size**2 * self.base_filters
        return max(1, 2**24 // values_per_crop)

    def check(self) -> None:
        super().check()
        if not all(weight >= 0 for weight in self.class_weights):
            raise UserError("--class_weights must not be negative.")
