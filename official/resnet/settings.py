"""ResNet's flags. Their defaults are the published recipe for the chosen size."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from official.errors import UserError
from official.training.optional_flags import BatchNormFlags, ImageFileFlags, PretrainedFlags
from official.training.pretrained import Pretrained
from official.training.settings import OptimizerName, Schedule, fixed_flag, flag

# For each ImageNet size: the blocks of each stage, and whether they are bottlenecks.
IMAGENET_SIZES = {
    18: ((2, 2, 2, 2), False),
    34: ((3, 4, 6, 3), False),
    50: ((3, 4, 6, 3), True),
    101: ((3, 4, 23, 3), True),
    152: ((3, 8, 36, 3), True),
}
# Goyal et al. 2017, with the label smoothing of He et al. 2019.
IMAGENET_RECIPE = {
    "image_size": 224,
    "augmentation": "resized_crop",
    "batch_size": 256,
    "train_epochs": 90,
    "warmup_epochs": 5.0,
    "lr_steps": (30 / 90, 60 / 90, 80 / 90),
    "label_smoothing": 0.1,
}
FINE_TUNING_RECIPE = {
    "batch_size": 64,
    "train_epochs": 4,
    "optimizer": "adamw",
    "learning_rate": 5e-4,
    "lr_schedule": "cosine",
    "warmup_epochs": 0.3,
    "weight_decay": 0.01,
    "min_crop_area": 0.5,
}
DIGITS_RECIPE = {"train_epochs": 4, "lr_schedule": "cosine", "warmup_epochs": 0.5, "flip": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetSettings(BatchNormFlags, PretrainedFlags, ImageFileFlags):
    """ResNet (defaults are for CIFAR; the digits, ImageNet's sizes and --pretrained have others)"""

    model = "resnet"

    resnet_size: Literal[20, 32, 44, 56, 110, 18, 34, 50, 101, 152] = fixed_flag(
        20, "The first five are for CIFAR, the others for ImageNet (v1.5)."
    )
    image_size: int = flag(32, "The side of the square that the model sees.", least=8)
    augmentation: Literal["pad_crop", "resized_crop", "none"] = flag(
        "pad_crop", "pad_crop shifts the image; resized_crop takes a random part."
    )
    shift: int | None = flag(
        None, "How many pixels pad_crop may shift. By default an eighth of the side.", least=0
    )
    min_crop_area: float = flag(0.08, "The least part that resized_crop takes.", least=0, below=1)
    flip: bool = flag(True, "Mirrors half of the training images, unless --augmentation is none.")
    label_smoothing: float = flag(0.0, "The weight that is spread evenly.", least=0, below=1)
    freeze_bn: bool = flag(
        False,
        "Trains with batch norm's moving averages, and keeps them. Published weights switch it on.",
    )

    # He et al. 2016: 64,000 steps, with the rate divided by 10 at 32,000 and 48,000.
    train_epochs: int = 164
    optimizer: OptimizerName = "momentum"
    learning_rate: float = 0.1
    lr_schedule: Schedule = "step"
    weight_decay: float = 1e-4

    @classmethod
    def recipe_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        inherited = {}
        if given.get("pretrained"):
            source = Pretrained.find(given["pretrained"], cls.model)
            # A new data set's statistics spoil published features more than a few epochs mend.
            freeze = source.config["settings"].get("freeze_bn", False) if source.is_run else True
            inherited = _architecture(source) | {"freeze_bn": freeze and not given.get("sync_bn")}
        size = given.get("resnet_size", inherited.get("resnet_size", cls.resnet_size))
        recipe: dict[str, Any] = dict(IMAGENET_RECIPE) if size in IMAGENET_SIZES else {}
        if size == 110:
            recipe["warmup_epochs"] = 1.0
        if not (given.get("data_dir") or given.get("use_synthetic_data")):
            recipe |= DIGITS_RECIPE
        return recipe | (FINE_TUNING_RECIPE if given.get("pretrained") else {}) | inherited

    @property
    def recipe_micro_batch_size(self) -> int:
        return self.bn_group_size

    @property
    def group_size(self) -> int | None:
        return None if self.freeze_bn else super().group_size

    @property
    def largest_shift(self) -> int:
        if self.augmentation != "pad_crop":
            return 0
        return self.image_size // 8 if self.shift is None else self.shift

    def check(self) -> None:
        super().check()
        if self.largest_shift >= self.image_size:
            raise UserError(f"--shift {self.shift} would leave nothing of the image. Lower it.")
        if self.freeze_bn and not self.pretrained:
            raise UserError("--freeze_bn would keep statistics of no data. Give --pretrained.")
        if self.freeze_bn and self.sync_bn:
            raise UserError("--freeze_bn takes no statistics for --sync_bn. Add --nofreeze_bn.")


def _architecture(source: Pretrained) -> dict[str, Any]:
    config = source.config
    if source.is_run:
        return {k: config["settings"][k] for k in ("resnet_size", "image_size", "augmentation")}
    found = (tuple(config.get("depths", ())), config.get("layer_type") == "bottleneck")
    is_v15 = not (config.get("downsample_in_first_stage") or config.get("downsample_in_bottleneck"))
    for size, blocks in IMAGENET_SIZES.items():
        if blocks == found and is_v15:
            return {"resnet_size": size}
    raise UserError(f"{source.name} is none of the ResNets v1.5 of sizes {list(IMAGENET_SIZES)}.")
