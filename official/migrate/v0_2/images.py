"""Lists the image files that 0.2.0 knew."""

from collections.abc import Iterator
from pathlib import Path

from official.datasets import folders

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif"),
    *(".webp", ".tif", ".tiff", ".ppm", ".pgm"),
)


def below(folder: Path) -> Iterator[str]:
    return folders.images_below(folder, SUFFIXES)


def by_class(folder: Path) -> dict[str, list[str]]:
    return {folders.plain(each.name): list(below(each)) for each in folders.folders_in(folder)}
