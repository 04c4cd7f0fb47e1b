"""`official.unet.masks`, which became `masks` and `mask_classes` in `official.datasets.formats`."""

from collections.abc import Mapping
from pathlib import Path

from official.datasets.formats import mask_classes
from official.datasets.formats.masks import COLOUR, Coding, Mask, read, show
from official.datasets.formats.pages import Page
from official.unet.settings import UNetSettings

__all__ = ["COLOUR", "Coding", "Mask", "infer", "read", "show"]


def infer(
    found: Mapping[Page, Mask], data_dir: Path, settings: UNetSettings
) -> tuple[Coding, list[str]]:
    return mask_classes.infer(
        found, data_dir, num_classes=settings.num_classes, ignore_label=settings.ignore_label
    )
