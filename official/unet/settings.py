"""The U-Net's flags. Their defaults are its recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from official.errors import UserError
from official.resnet import settings as resnet
from official.training import (
    AveragingFlags,
    ClassWeights,
    ExportSizeFlags,
    ImageFileFlags,
    MirrorFlags,
    Pretrained,
    PretrainedFlags,
    class_weights,
    fixed_flag,
    flag,
)

# The defaults that differ for the embedded scenes, which are small and mostly background. Digits
# must not be mirrored, and so short a run gains nothing from other augmentation.
SCENES_RECIPE = {
    "depth": 3,
    "crop_size": 64,
    "batch_size": 8,
    "train_epochs": 3,
    "epochs_between_evals": 1,
    "learning_rate": 3e-3,
    "warmup_epochs": 0.2,
    "class_weights": "auto",
    "flip": "none",
    "rotation": 0.0,
    "elastic": 0.0,
    "intensity": 0.0,
}
# Those for a ResNet encoder, which was pretrained on photographs.
RESNET_RECIPE = {
    "crop_size": 192,
    "train_epochs": 80,
    "epochs_between_evals": 40,
    "bn_group_size": 2,
    "optimizer": "adamw",
    "learning_rate": 4e-3,
    "weight_decay": 0.01,
    "class_weights": "auto",
    "rare_crops": 0.3,
    "zoom": 1.3,
    "rotation": 0.0,
    "elastic": 0.0,
    "intensity": 0.2,
}
_INHERITED_FROM_RUN = ("encoder", "depth", "base_filters", "image_size")
_RESNET_HALVINGS = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class UNetSettings(PretrainedFlags, ImageFileFlags, AveragingFlags, MirrorFlags, ExportSizeFlags):
    """U-Net (the embedded scenes and a ResNet encoder bring other defaults)"""

    model = "unet"  # A run records this name, and only a model of that name may resume it.

    encoder: Literal["unet", "resnet18", "resnet34", "resnet50", "resnet101", "resnet152"] = (
        fixed_flag("unet", "It follows --pretrained. A ResNet has its own depth and widths.")
    )
    depth: int = fixed_flag(4, "How often the image is halved.", least=1, below=8)
    base_filters: int = fixed_flag(16, "The first level's width; the paper has 64.", least=2)
    bn_group_size: int = flag(
        32, "The crops that the norms behind a ResNet take together. Its recipe has 2.", least=1
    )
    data_format: Literal[
        "auto", "masks", "coco", "yolo", "yolo_polygons", "labelme", "via", "cvat"
    ] = flag("auto", "If --data_dir has several.")
    label_column: str | None = flag(None, "The attribute that names the class of VIA's regions.")
    images_dir: str | None = flag(None, "The name of the images' folders in --data_dir.")
    masks_dir: str | None = flag(None, "The name of the masks' folders in --data_dir.")
    class_list: str | None = flag(None, "A file that names the classes.", is_path=True)
    num_classes: int | None = fixed_flag(None, "By default, the masks decide.", least=2, below=256)
    ignore_label: int | None = fixed_flag(
        None, "The mask value to ignore; -1 ignores none. By default 255, unless that is a class."
    )
    class_weights: ClassWeights = flag(
        (), "A weight for each class in the cross-entropy. auto is one over the root of its pixels."
    )
    image_size: int | None = flag(
        None,
        "Resizes each image's shorter side to this. Masks are still scored and predicted at their "
        "own size.",
        least=8,
        below=4097,
        decides_scores=True,
        everyday=True,
    )
    dice_weight: float = flag(1.0, "The weight of the soft Dice loss.", least=0)
    crop_size: int = flag(
        128, "The side of the squares that training cuts out.", least=8, everyday=True
    )
    rare_crops: float = flag(
        0.0, "The part of the crops that are placed on a class, each equally often.", least=0
    )
    augment: bool = flag(
        True,
        "Applies --flip, --rotation, --zoom, --elastic and --intensity to the training crops. "
        "--noaugment turns all five off; a crop's place stays random.",
    )
    flip: Literal["none", "horizontal", "both"] = flag("horizontal", "How crops may be mirrored.")
    rotation: float = flag(10.0, "The largest rotation, in degrees.", least=0)
    zoom: float = flag(1.0, "The largest factor by which crops grow or shrink.", least=1, below=16)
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
        inherited = (
            _inherited_settings(given["pretrained"], cls.model) if given.get("pretrained") else {}
        )
        has_resnet = {**inherited, **given}.get("encoder", "unet") != "unet"
        if has_resnet and given.keys() & {"depth", "base_filters"}:
            raise UserError(
                "A ResNet encoder has its own --depth and --base_filters.", advice="Drop them."
            )
        uses_scenes = not (given.get("data_dir") or given.get("use_synthetic_data"))

        # Each update overrides those before it.
        recipe: dict[str, Any] = {}
        if has_resnet:
            recipe.update(RESNET_RECIPE)
        if uses_scenes:
            recipe.update(SCENES_RECIPE)
        if given.get("mode", "train") != "train":  # Older runs have no counts to weigh by.
            recipe.pop("class_weights", None)
        return recipe | inherited

    @property
    def resnet_size(self) -> int | None:
        return None if self.encoder == "unet" else int(self.encoder.removeprefix("resnet"))

    @property
    def group_size(self) -> int | None:
        if self.resnet_size:  # Only that network has batch norm.
            return min(self.bn_group_size, self.batch_size)
        return super().group_size

    @property
    def halvings(self) -> int:
        """How often the encoder halves the image."""
        return _RESNET_HALVINGS if self.resnet_size else self.depth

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
        filters = 64 if self.resnet_size else self.base_filters
        values_per_crop = self.crop_size**2 * filters
        return max(1, 2**24 // values_per_crop)

    def check(self) -> None:
        super().check()
        class_weights.check(self.class_weights)
        if self.resnet_size and not self.pretrained:
            raise UserError(
                "A ResNet encoder learns only from trained weights.", advice="Give --pretrained."
            )
        self.check_whole_groups()
        if self.rare_crops > 1:
            raise UserError(f"--rare_crops is {self.rare_crops}, but must be at most 1.")


def _inherited_settings(name: str, model: str) -> dict[str, Any]:
    """Returns the defaults that a run takes over from the weights that it starts with."""
    source = Pretrained.find(name, model, "resnet")
    if source.model == "resnet":
        size = resnet.size_of(source)
        if size not in resnet.IMAGENET_SIZES:
            raise UserError(
                f"{name} is a ResNet-{size}, but an encoder has one of ImageNet's sizes."
            )
        return {"encoder": f"resnet{size}"}
    if not source.run:
        raise UserError(
            f"{name} is a U-Net of another library.", advice="Give a ResNet, or one of our runs."
        )
    stored = source.run.settings
    return {flag: stored[flag] for flag in _INHERITED_FROM_RUN if flag in stored}
