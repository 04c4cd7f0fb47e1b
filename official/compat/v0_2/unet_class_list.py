"""`official.unet.class_list`, which is now in `official.datasets.formats`."""

from pathlib import Path

from official.datasets.formats import class_list
from official.datasets.formats.class_list import Colour
from official.datasets.listing import Listing

__all__ = ["Colour", "read"]


def read(data_dir: Path) -> tuple[list[str], list[Colour]]:
    listed = class_list.find(Listing(data_dir))
    return listed.names, listed.colours
