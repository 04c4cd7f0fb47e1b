"""DETR's flags. Their defaults are the published recipe."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from official.errors import UserError
from official.training import (
    AveragingFlags,
    ExportSizeFlags,
    ImageFileFlags,
    MirrorFlags,
    OptimizerName,
    Pretrained,
    PretrainedFlags,
    Schedule,
    fixed_flag,
    flag,
)

# These replace the defaults on the embedded scenes, which a CPU learns in minutes.
SCENES_RECIPE = {
    "detr_size": "small",
    "num_queries": 10,
    "image_size": 64,
    "augment": False,
    "dropout": 0.0,
    "batch_size": 32,
    "train_epochs": 5,
    "learning_rate": 1e-3,
    "lr_schedule": "cosine",
    "warmup_epochs": 0.3,
}
# These replace the defaults when --pretrained is a whole DETR. A few hundred images give few steps,
# so the batches are small, and there is no dropout to slow them.
FINE_TUNING_RECIPE = {
    "batch_size": 2,
    "train_epochs": 16,
    "epochs_between_evals": 4,
    "lr_schedule": "cosine",
    "warmup_epochs": 0.3,
    "dropout": 0.0,
    "head_rate_factor": 10.0,  # The heads have the most to learn.
}
PUBLISHED = "facebook/detr-resnet-50"  # A run on files starts from these weights by default.
FINE_TUNING_IMAGE_SIZE = 480  # The least that the published weights were trained at.

_FILE_FLAGS = ("data_dir", "train_annotations", "eval_annotations")
_DATA_FLAGS = (*_FILE_FLAGS, "use_synthetic_data")
_INHERITED_FROM_RUN = ("detr_size", "num_queries", "image_size", "masks")
_PIXELS_PER_MICRO_BATCH = 256 * 256
_PIXELS_PER_GPU_MICRO_BATCH = 2 * 800 * 800


@dataclasses.dataclass(frozen=True, kw_only=True)
class DetrSettings(PretrainedFlags, ImageFileFlags, AveragingFlags, MirrorFlags, ExportSizeFlags):
    """DETR (defaults are the paper's; the embedded scenes and fine-tuning bring their own)"""

    model = "detr"

    detr_size: Literal["r50", "small"] = fixed_flag("r50", "small is for CPUs.")
    num_queries: int = fixed_flag(100, "The most objects that an image can have.", least=1)
    masks: bool = fixed_flag(
        False, "Adds the mask head, and trains it from the segmentations.", everyday=True
    )
    image_size: int = flag(
        800,
        "The shorter side; the longer is at most 1333/800 of it.",
        least=16,
        everyday=True,
        decides_scores=True,
    )
    augment: bool = flag(True, "Flips, scales and crops training images.")
    dropout: float = flag(0.1, "The rate of dropout in the transformer.", least=0, below=1)
    backbone_rate_factor: float = flag(0.1, "Scales the rate of a pretrained backbone.", least=0)
    head_rate_factor: float = flag(
        1.0, "Scales the rate of the class and mask heads. Fine-tuning has 10.", least=0
    )
    data_format: Literal[
        "auto", "coco", "yolo", "yolo_keypoints", "yolo_polygons", "voc", "labelme", "via", "cvat"
    ] = flag("auto", "If --data_dir has several, or YOLO's lines could be of two kinds.")
    label_column: str | None = flag(None, "The attribute that names the class of VIA's regions.")
    clip_boxes: bool = flag(
        False, "Takes data in which over 5% of the boxes pass the image's edge."
    )
    train_annotations: str | None = flag(
        None, "The COCO file to train on, or YOLO's YAML file.", is_path=True
    )
    eval_annotations: str | None = flag(None, "The COCO file to evaluate on.", is_path=True)
    score_threshold: float = flag(
        0.5, "The least score that a listed detection has.", least=0, below=1
    )

    # These are new defaults for flags that every model has. They are the paper's recipe.
    batch_size: int = 64
    train_epochs: int = 300
    optimizer: OptimizerName = "adamw"
    learning_rate: float = 1e-4
    lr_schedule: Schedule = "step"
    lr_steps: tuple[float, ...] = (2 / 3,)
    weight_decay: float = 1e-4
    clip_norm: float = 0.1

    @classmethod
    def recipe_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the defaults that suit the flags that the user has `given`."""
        if cls._starts_from_published(given):
            recipe = {**FINE_TUNING_RECIPE, "image_size": FINE_TUNING_IMAGE_SIZE}
            is_training = given.get("mode", "train") == "train"  # To inspect needs no weights.
            if is_training and given.get("num_queries", cls.num_queries) != cls.num_queries:
                raise UserError(
                    f"The published DETR has {cls.num_queries} queries, and from random weights "
                    "it learns very little.",
                    advice="Drop --num_queries, or give --pretrained microsoft/resnet-50 or none.",
                )
            return recipe | {"pretrained": PUBLISHED} if is_training else recipe
        if given.get("pretrained"):
            source = Pretrained.find(given["pretrained"], cls.model, "resnet")
            return _recipe_for_pretrained(source, given.get("mode", "train"))
        if any(given.get(name) for name in _DATA_FLAGS):
            return {}
        return SCENES_RECIPE

    @classmethod
    def _starts_from_published(cls, given: Mapping[str, Any]) -> bool:
        """From random weights, DETR-R50 needs far more images than most people have."""
        has_files = any(given.get(name) for name in _FILE_FLAGS)
        is_r50 = given.get("detr_size", cls.detr_size) == cls.detr_size
        is_new_run = given.get("mode", "train") in ("train", "inspect")
        return has_files and is_r50 and is_new_run and "pretrained" not in given

    @property
    def recipe_micro_batch_size(self) -> int:
        pixels_per_image = self.image_size**2
        return max(1, _PIXELS_PER_MICRO_BATCH // pixels_per_image)

    @property
    def gpu_micro_batch_size(self) -> int:
        pixels_per_image = self.image_size**2
        return max(1, _PIXELS_PER_GPU_MICRO_BATCH // pixels_per_image)

    def check(self) -> None:
        super().check()
        if self.use_synthetic_data and (self.train_annotations or self.eval_annotations):
            raise UserError(
                "--use_synthetic_data and annotations both name the data.", advice="Drop one."
            )


def _recipe_for_pretrained(source: Pretrained, mode: str) -> dict[str, Any]:
    if source.model == "resnet":
        return {}  # The paper starts from a pretrained backbone too, so its recipe applies.

    recipe: dict[str, Any] = dict(FINE_TUNING_RECIPE)
    if source.run:
        for name in _INHERITED_FROM_RUN:
            recipe[name] = source.run.settings[name]
    elif _is_detr_r50(source.config):
        recipe["num_queries"] = source.config.get("num_queries", 100)
        if mode in ("train", "inspect"):
            recipe["image_size"] = FINE_TUNING_IMAGE_SIZE
    else:
        raise UserError(f"{source.name} is not DETR-R50. No other published size is supported.")
    return recipe


def _is_detr_r50(config: Mapping[str, Any]) -> bool:
    """Takes a config of the transformers library, where a missing key has DETR-R50's value."""
    return (
        config.get("backbone", "resnet50") == "resnet50"
        and not config.get("dilation")
        and config.get("encoder_layers", 6) == 6
        and config.get("decoder_layers", 6) == 6
    )
