"""The names that left `official.unet.data` with the readers of its files."""

import logging

from official.datasets.formats.pages import Page

__all__ = ["Item", "log"]

Item = tuple[Page, Page]
log = logging.getLogger("official.unet")
