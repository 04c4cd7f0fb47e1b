"""Ties the pictures of a split to their image files: their paths and their sizes."""

import collections
import os
import struct
from collections.abc import Sequence

from official.datasets import folders, images, sharing
from official.datasets.formats.objects import Annotations, Picture
from official.errors import UserError

# JPEG's markers.
_START = b"\xff\xd8"
_FRAMES = (0xFFC0, 0xFFC2)  # Baseline and progressive. They give the size.
_EXIF = 0xFFE1
_PIXELS = 0xFFDA


def place(annotations: Annotations, paths: Sequence[str | None], skip_bad_files: bool) -> None:
    """Gives each picture the path of its image, which is None if that is missing."""
    origin = annotations.origin
    for picture, path in zip(annotations.pictures, paths, strict=True):
        if path is None and not skip_bad_files:
            raise UserError(
                f"{origin} names {picture.file_name}, which is not in the data folder "
                f"({paths.count(None):,} missing in all).",
                advice="Add it, or give --skip_bad_files.",
            )
        # The name might lead out of the data folder. This path is sure not to exist, and still
        # says which image is missing.
        picture.file_name = path or f"{origin}/|{_as_base_name(picture.file_name)}"


def check_distinct(annotations: Annotations) -> None:
    """Each of two entries would teach that the other's objects are background."""
    counts = collections.Counter(picture.file_name for picture in annotations.pictures)
    for path, count in counts.most_common(1):
        if count > 1:
            raise UserError(
                f"{annotations.origin} has {count} entries for {path}.",
                advice="Merge them, or give each its own image.",
            )


def measure(annotations: Annotations, skip_bad_files: bool) -> None:
    """Gives each picture the size of its image, which must be the annotated one if it has any."""
    paths = [picture.file_name for picture in annotations.pictures]
    sizes = sharing.map_headers(_size_or_zeros, paths)
    for picture, (height, width) in zip(annotations.pictures, sizes.tolist(), strict=True):
        if height and picture.size in (None, (height, width)):
            picture.size = height, width
        elif not skip_bad_files:
            raise _fault_of(picture, annotations.origin)
        elif picture.size and not all(0 < side < 2**31 for side in picture.size):
            picture.size = None  # It fits no tensor. An image of unknown size is skipped too.


def _as_base_name(name: str) -> str:
    return folders.encodable(name).replace("/", "|").replace("\0", "|")


def _size(path: str) -> tuple[int, int]:
    with images.opened(path) as image:
        return images.upright_size(image)


def _size_or_zeros(path: str) -> tuple[int, int]:
    try:
        return _size_of_plain_jpeg(path) or _size(path)
    except (UserError, OSError):
        return 0, 0


def _size_of_plain_jpeg(path: str) -> tuple[int, int] | None:
    """Skips from segment to segment, which is far quicker than Pillow's parsing of each."""
    size = None
    with open(path, "rb") as file:
        if file.read(2) != _START:
            return None
        while len(segment := file.read(9)) == 9:
            marker, length, bits, height, width = struct.unpack(">HHBHH", segment)
            if marker == _PIXELS:
                return size
            if marker == _EXIF or marker < min(_FRAMES):
                break
            if marker in _FRAMES and bits == 8 and height * width <= images.MAX_PIXELS:
                size = height, width
            file.seek(2 + length - len(segment), os.SEEK_CUR)
    return None


def _fault_of(picture: Picture, origin: str) -> UserError:
    height, width = _size(picture.file_name)  # This raises if the file cannot be read.
    annotated_height, annotated_width = picture.size or (0, 0)
    return UserError(
        f"{picture.file_name} shows as {width} x {height}, but {origin} has it as "
        f"{annotated_width} x {annotated_height}, so its boxes would miss. It was turned or "
        "resized after it was annotated."
    )
