"""ResNet's flags. Their defaults are the published recipe for the chosen size."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from official.errors import UserError
from official.training import (
    AveragingFlags,
    BatchNormFlags,
    ClassWeights,
    ImageFileFlags,
    MirrorFlags,
    OptimizerName,
    Pretrained,
    PretrainedFlags,
    Schedule,
    class_weights,
    fixed_flag,
    flag,
)

__all__ = ["IMAGENET_SIZES", "ResNetSettings", "size_of"]


class BlockLayout(NamedTuple):
    """The blocks of an ImageNet network."""

    depths: tuple[int, ...]  # The number of blocks in each stage.
    bottleneck: bool  # Whether a block is 1x1, 3x3, 1x1, or else two 3x3 convolutions.


# The blocks of each ImageNet network, by its number of layers.
IMAGENET_SIZES = {
    18: BlockLayout(depths=(2, 2, 2, 2), bottleneck=False),
    34: BlockLayout(depths=(3, 4, 6, 3), bottleneck=False),
    50: BlockLayout(depths=(3, 4, 6, 3), bottleneck=True),
    101: BlockLayout(depths=(3, 4, 23, 3), bottleneck=True),
    152: BlockLayout(depths=(3, 8, 36, 3), bottleneck=True),
}
WIDE_SIZE = 9
_PAIR = 2  # The examples that --mixup and --cutmix take together.
_INHERITED_FROM_RUN = (
    "resnet_size",
    "image_size",
    "augmentation",
    "freeze_bn",
    "centre_crop",
    "resizing",
)

# A recipe replaces the defaults of some flags. `ResNetSettings.recipe_for` chooses which apply.
# ImageNet's is that of Goyal et al. 2017, with the label smoothing of He et al. 2019.
IMAGENET_RECIPE = {
    "image_size": 224,
    "augmentation": "resized_crop",
    "batch_size": 256,
    "train_epochs": 90,
    "warmup_epochs": 5.0,
    "lr_steps": (30 / 90, 60 / 90, 80 / 90),  # The rate drops at epochs 30, 60 and 80.
    "label_smoothing": 0.1,
}
WIDE_RECIPE = {
    "batch_size": 256,
    "bn_group_size": 64,
    "train_epochs": 8,
    "optimizer": "nesterov",
    "learning_rate": 0.33,
    "lr_schedule": "linear",
    "warmup_epochs": 1.5,
    "weight_decay": 1.3e-3,
    "label_smoothing": 0.2,
    "shift": 2,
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
# This one is for the embedded digits, which a run without --data_dir trains on.
DIGITS_RECIPE = {
    "train_epochs": 4,
    "lr_schedule": "cosine",
    "warmup_epochs": 0.5,
    "flip": False,  # A mirrored digit is not the same digit.
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetSettings(BatchNormFlags, PretrainedFlags, ImageFileFlags, AveragingFlags, MirrorFlags):
    """ResNet (defaults are for CIFAR; the digits, ImageNet's sizes and --pretrained have others)"""

    model = "resnet"  # A run records this name, and only a model of that name may resume it.

    # A run remembers these flags. When it resumes, it refuses a new value for a `fixed_flag`.
    resnet_size: Literal[9, 20, 32, 44, 56, 110, 18, 34, 50, 101, 152] = fixed_flag(
        20,
        "The first six are for CIFAR, where 9 learns soonest; the others for ImageNet (v1.5).",
        everyday=True,
    )
    data_format: Literal[
        "auto", "folders", "table", "records", "tfds", "cifar", "tiny_imagenet", "idx"
    ] = flag("auto", "If --data_dir has several.")
    labels: str | None = flag(None, "A table of file names and labels.", is_path=True)
    eval_labels: str | None = flag(None, "That of the images to evaluate on.", is_path=True)
    label_column: str | None = flag(
        None, "The label's column in a table, or feature in records. Or a,b,c: one for each class."
    )
    label_separator: Literal["auto", "none", "bar", "semicolon", "comma", "space"] = flag(
        "auto",
        "What stands between the classes of an image that has several. With none, it has one.",
    )
    class_list: str | None = flag(
        None, "A file that names classes which the data numbers.", is_path=True
    )
    class_depth: int | None = flag(None, "How many levels of folders name a class.", least=1)
    image_size: int = flag(
        32,
        "The side of the square that the model sees.",
        least=8,
        everyday=True,
        decides_scores=True,
    )
    augment: bool = flag(
        True,
        "Augments training images. --noaugment overrides --augmentation, --shift, --flip, "
        "--rand_augment, --mixup and --cutmix, and leaves evaluation as it is.",
    )
    augmentation: Literal["pad_crop", "resized_crop", "none"] = flag(
        "pad_crop", "pad_crop shifts the image; resized_crop takes a random part."
    )
    shift: int | None = flag(
        None, "How many pixels pad_crop may shift. By default an eighth of the side.", least=0
    )
    min_crop_area: float = flag(
        0.08, "The smallest fraction of the area that resized_crop takes.", least=0, below=1
    )
    flip: bool = flag(True, "Mirrors half of the training images, unless --augmentation is none.")
    rand_augment: float = flag(
        0.0, "The strength of two random changes to each image, such as 0.3.", least=0, below=1
    )
    mixup: float = flag(0.0, "Blends pairs of images. It is Mixup's alpha, such as 0.2.", least=0)
    cutmix: float = flag(
        0.0, "Pastes in a box of another image. It is the alpha, such as 1.", least=0
    )
    centre_crop: float = flag(
        0.875,
        "With resized_crop, the part of the shorter side that evaluation keeps.",
        decides_scores=True,
    )
    resizing: Literal["transformers", "timm", "timm_bilinear"] = flag(
        "transformers",
        "Whose resizing and rounding evaluation has. It follows --pretrained.",
        decides_scores=True,
    )
    class_weights: ClassWeights = flag(
        (), "A weight for each class in the loss. With auto, all classes count equally."
    )
    monitor: Literal["accuracy", "balanced_accuracy", "mean_ap", "f1", "loss"] | None = flag(
        None,
        "Picks the best checkpoint, and when to stop early. By default accuracy, or mean_ap "
        "if images have several classes.",
    )
    label_smoothing: float = flag(
        0.0, "The part of each target that is spread evenly over all classes.", least=0, below=1
    )
    freeze_bn: bool = flag(
        False,
        "Trains with batch norm's moving averages, and keeps them. On for published weights.",
    )

    # These are new defaults for flags that every model has. They are the CIFAR recipe of He et al.
    # 2016: 64,000 steps, with the rate divided by 10 at 32,000 and 48,000.
    train_epochs: int = 164
    optimizer: OptimizerName = "momentum"
    learning_rate: float = 0.1
    lr_schedule: Schedule = "step"
    weight_decay: float = 1e-4

    @classmethod
    def recipe_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the defaults that depend on other flags.

        Args:
            given: The flags on the command line, by name. They override these defaults.
        """
        inherited = {}
        if given.get("pretrained"):
            pretrained = Pretrained.find(given["pretrained"], cls.model)
            inherited = _inherited_settings(pretrained)
            if given.get("sync_bn"):  # It asks for batch statistics, which freeze_bn would ignore.
                inherited["freeze_bn"] = False
        default_size = inherited.get("resnet_size", cls.resnet_size)
        size = given.get("resnet_size", default_size)
        uses_embedded_digits = not given.get("data_dir") and not given.get("use_synthetic_data")

        # Each update overrides those before it.
        recipe: dict[str, Any] = {}
        if size in IMAGENET_SIZES:
            recipe.update(IMAGENET_RECIPE)
        if size == WIDE_SIZE:
            recipe.update(WIDE_RECIPE)
        if size == 110:  # He et al. found that this depth needs a warm-up to start converging.
            recipe.update(warmup_epochs=1.0)
        if uses_embedded_digits:
            recipe.update(DIGITS_RECIPE)
        if given.get("pretrained"):
            recipe.update(FINE_TUNING_RECIPE)
            recipe.update(inherited)
        return recipe

    @property
    def recipe_micro_batch_size(self) -> int:
        return self.bn_group_size

    @property
    def gpu_micro_batch_size(self) -> int:
        # At 224 pixels this is one group of batch norm, so no layer has to split and join groups.
        pixels = 32 * 224**2 if self.resnet_size in IMAGENET_SIZES else 512 * 32**2
        return max(1, pixels // self.image_size**2)

    @property
    def group_size(self) -> int | None:
        # Frozen batch norm takes no statistics, so no examples need to stay together.
        size = None if self.freeze_bn else super().group_size
        return size or (_PAIR if self.mixes else None)

    @property
    def mixes(self) -> bool:
        return self.augment and bool(self.mixup or self.cutmix)

    @property
    def largest_shift(self) -> int:
        """How many pixels augmentation may move an image, in each direction."""
        if self.augmentation != "pad_crop":
            return 0
        if self.shift is None:
            return self.image_size // 8
        return self.shift

    def check(self) -> None:
        size = self.micro_batch_size
        only_pairs = self.mixes and (self.freeze_bn or self.sync_bn)
        if only_pairs and size and size % _PAIR and size < self.batch_size:
            raise UserError(
                "--mixup and --cutmix take pairs.", advice="Give an even --micro_batch_size."
            )
        super().check()
        class_weights.check(self.class_weights)
        if self.mixes and self.group_size == 1:
            raise UserError(
                "--mixup and --cutmix take pairs.", advice="Raise --batch_size or --bn_group_size."
            )
        if not 0.1 <= self.centre_crop <= 1:
            raise UserError(f"--centre_crop is {self.centre_crop}, but must be from 0.1 to 1.")
        if (self.labels or self.eval_labels) and not self.data_dir:
            raise UserError(
                "A table of labels needs its images.", advice="Name their folder with --data_dir."
            )
        if self.labels and self.data_format not in ("auto", "table"):
            raise UserError(
                f"--data_format {self.data_format} takes no --labels.", advice="Drop one."
            )
        if self.largest_shift >= self.image_size:
            raise UserError(
                f"--shift {self.shift} would leave nothing of the image.", advice="Lower it."
            )
        if self.freeze_bn and not self.pretrained:
            raise UserError(
                "--freeze_bn needs trained statistics to keep.", advice="Give --pretrained."
            )
        if self.freeze_bn and self.sync_bn:
            raise UserError(
                "--freeze_bn takes no statistics for --sync_bn.", advice="Add --nofreeze_bn."
            )


def _inherited_settings(pretrained: Pretrained) -> dict[str, Any]:
    """Returns the defaults that a run takes over from the weights that it starts with."""
    if pretrained.run is None:
        # Published features depend on their batch norm statistics. A new data set's statistics
        # would harm them more than a few epochs can repair.
        published = {"resnet_size": size_of(pretrained), "freeze_bn": True}
        return published | (_timm_preprocessing(pretrained) if pretrained.is_timm else {})

    return {name: pretrained.run.settings[name] for name in _INHERITED_FROM_RUN}


def _timm_preprocessing(pretrained: Pretrained) -> dict[str, Any]:
    match pretrained.config.get("pretrained_cfg"):
        case {
            "input_size": [3, int(side), _],
            "crop_pct": int(fraction) | float(fraction),
            "interpolation": "bicubic" | "bilinear" as method,
            "mean": [0.485, 0.456, 0.406],
            "std": [0.229, 0.224, 0.225],
        }:
            resizing = "timm" if method == "bicubic" else "timm_bilinear"
            return {"image_size": side, "centre_crop": fraction, "resizing": resizing}
    raise UserError(
        f"{pretrained.name} has a preprocessing that is not supported. It must take RGB images, "
        "normalized by ImageNet's statistics."
    )


def size_of(pretrained: Pretrained) -> int:
    """Returns the size of a pretrained ResNet.

    Args:
        pretrained: Published weights, or a run.
    """
    config = pretrained.config
    if pretrained.run:
        return int(pretrained.run.settings["resnet_size"])
    layout = BlockLayout(
        depths=tuple(config.get("depths", ())),
        bottleneck=config.get("layer_type") == "bottleneck",
    )
    # Either of these options puts a stride where v1.5 has none.
    stride_options = ("downsample_in_first_stage", "downsample_in_bottleneck")
    has_other_strides = any(config.get(option) for option in stride_options)
    for size, size_layout in IMAGENET_SIZES.items():
        is_named = config.get("architecture") == f"resnet{size}"  # timm's have only a name.
        if is_named or (layout == size_layout and not has_other_strides):
            return size
    raise UserError(
        f"{pretrained.name} is none of the ResNets v1.5 of sizes {list(IMAGENET_SIZES)}."
    )
