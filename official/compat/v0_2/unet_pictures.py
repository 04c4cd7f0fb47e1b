"""The names of `official.unet.pictures` that `official.datasets.formats.pages` has changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from official.datasets.formats.pages import Page, convert
from official.datasets.formats.pages import list_pages as pages
from official.datasets.formats.pages import read_without_pillow as beyond_pillow
from official.datasets.formats.pages import reporting_read_errors as refusing_by_name

__all__ = ["beyond_pillow", "conform", "pages", "refusing_by_name"]


def conform(pixels: np.ndarray, facts: Mapping[str, Any], page: Page) -> np.ndarray:
    return convert(pixels, channels=facts["channels"], dtype=facts["dtype"], page=page)
