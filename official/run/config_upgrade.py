"""Fills in what the `config.json` of an earlier release lacks, as that release would have had it.

Today's defaults must not be taken, since they may change. So a new flag that a run remembers gets
an entry here, with the value under which earlier runs behave as they did.
"""

import math
import sys
from typing import Any

# By the format that first has them, and then by a flag that tells the runs which they apply to.
_ADDED_SETTINGS: dict[int, dict[str, dict[str, Any]]] = {
    2: {
        "seed": {
            "checkpoint_every_seconds": 600.0,
            "portable": False,
            "tta_flip": False,
            "ema_decay": 0.0,
        },
        "download": {"augment": True},
        "skip_bad_files": {"convert_images": True},  # 0.2.0 took any deep image for 16 bits.
        "resnet_size": {
            "data_format": "auto",
            "labels": None,
            "eval_labels": None,
            "label_column": None,
            "class_depth": None,
            "augment": True,
            "rand_augment": 0.0,
            "mixup": 0.0,
            "cutmix": 0.0,
            "freeze_bn": False,
            "centre_crop": 0.875,
            "resizing": "transformers",
            "class_weights": [],
            "monitor": None,
        },
        "base_filters": {
            "pretrained": None,
            "freeze_backbone": False,
            "encoder": "unet",
            "bn_group_size": 32,
            "images_dir": None,
            "masks_dir": None,
            "class_list": None,
            "image_size": None,
            "rare_crops": 0.0,
            "augment": True,
            "zoom": 1.0,
        },
        "detr_size": {"data_format": "auto"},
    },
    3: {
        "skip_bad_files": {
            "group_by": None,  # The manifest keeps an earlier run's split, whatever the groups are.
            "split_column": None,
            "ignore_files": [],
            "convert_images": False,
        },
        "resnet_size": {"label_separator": "none", "class_list": None},
        "base_filters": {"data_format": "auto", "label_column": None},
        "detr_size": {"head_rate_factor": 10.0, "clip_boxes": True, "label_column": None},
    },
}


def settings(stored: dict[str, Any], format_version: int) -> dict[str, Any]:
    added: dict[str, Any] = {}
    for first_version, by_flag in _ADDED_SETTINGS.items():
        for flag, values in by_flag.items():
            if format_version < first_version and flag in stored:
                added = values | added
    upgraded = stored | {name: value for name, value in added.items() if name not in stored}
    return _in_range(upgraded) if format_version == 1 else upgraded


def facts(stored: dict[str, Any], format_version: int) -> dict[str, Any]:
    has_masks = "coding" in stored
    return stored | {"pixel_rule": "directories"} if has_masks and format_version == 1 else stored


def _in_range(values: dict[str, Any]) -> dict[str, Any]:
    """0.2.0 took numbers of any size, as for "never"."""
    return {
        name: sys.maxsize if isinstance(value, int) and value > sys.maxsize else value
        for name, value in values.items()
        if not isinstance(value, float) or math.isfinite(value)
    }
