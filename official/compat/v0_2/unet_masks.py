"""`official.unet.masks`, which became `masks` and `mask_classes` in `official.datasets.formats`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from official.datasets.formats import class_list, mask_classes
from official.datasets.formats.mask_values import Summary
from official.datasets.formats.masks import COLOUR, Coding, Mask, read, show
from official.datasets.formats.pages import Page
from official.datasets.listing import Listing
from official.unet.settings import UNetSettings

__all__ = ["COLOUR", "Coding", "Mask", "infer", "read", "show"]


def infer(
    found: Mapping[Page, Mask], data_dir: Path, settings: UNetSettings
) -> tuple[Coding, list[str]]:
    def summary(mask: Mask) -> Summary:
        ones = np.ones_like(mask.values)
        return Summary(mask, pixels=ones, is_solid=ones > 0, pieces=0 * ones)

    return mask_classes.infer(
        {page: summary(mask) for page, mask in found.items()},
        class_list.find(Listing(data_dir)),
        num_classes=settings.num_classes,
        ignore_label=settings.ignore_label,
    )
