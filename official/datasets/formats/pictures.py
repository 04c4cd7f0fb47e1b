"""Checks the pictures of a split against their image files."""

import logging
from collections.abc import Sequence

from official.datasets import exif, folders, images, sharing
from official.datasets.formats.objects import Annotations, Picture
from official.errors import UserError

log = logging.getLogger(__name__)

_UNREADABLE = (0, 0, exif.UPRIGHT)


def stand_in_path(origin: str, name: str) -> str:
    """For a missing image. It is sure not to exist, wherever the name may lead, and says which."""
    base_name = folders.encodable(name).replace("/", "|").replace("\0", "|")
    return f"{origin}/|{base_name}"


def sizes_of(paths: Sequence[str]) -> list[tuple[int, int] | None]:
    """The upright height and width of each image, or None if it cannot be read."""
    headers = sharing.map_headers(_read_header, paths).tolist()
    return [(height, width) if height else None for height, width, _ in headers]


def measure(annotations: Annotations, skip_bad_files: bool) -> None:
    """Gives each picture the size of its image, which must be the annotated one if it has any."""
    headers = sharing.map_headers(_read_header, [p.file_name for p in annotations.pictures])
    in_doubt = []
    for picture, (height, width, orientation) in zip(
        annotations.pictures, headers.tolist(), strict=True
    ):
        if height and picture.size in (None, (height, width)):
            size_tells = picture.size and exif.swaps_sides(orientation) and height != width
            if orientation != exif.UPRIGHT and picture.things and not size_tells:
                in_doubt.append(picture.file_name)
            picture.size = height, width
        elif not skip_bad_files:
            raise _fault_of(picture, annotations.origin)
        elif picture.size and not all(0 < side < 2**31 for side in picture.size):
            picture.size = None  # It fits no tensor. An image of unknown size is skipped too.
    warn_of_turned(in_doubt)


def warn_of_turned(paths: Sequence[str]) -> None:
    """For images that EXIF turns, and whose labels fit them both as stored and as shown."""
    if paths:
        log.warning(
            f"EXIF turns {len(paths):,} of the images, such as {paths[0]}. Their labels are taken "
            "to fit them as a viewer shows them. Check that with --mode inspect, and remove the "
            "tags if they do not."
        )


def orientation_of(path: str) -> int:
    return _read_header(path)[2]


def advice_on_turning(path: str) -> str:
    """For an image whose labels have its sides the other way round."""
    if exif.swaps_sides(orientation_of(path)):
        return "EXIF turns it, and it was labelled without that turn. Remove its EXIF orientation."
    return "It was turned after it was labelled, or has lost its EXIF orientation."


def _read_header(path: str) -> tuple[int, int, int]:
    """The upright height and width, and the orientation."""
    try:
        with images.opened(path) as image:
            return *images.upright_size(image), images.orientation_of(image)
    except UserError:
        return _UNREADABLE


def _fault_of(picture: Picture, origin: str) -> UserError:
    with images.opened(picture.file_name) as image:  # This raises if the file cannot be read.
        height, width = images.upright_size(image)
    annotated_height, annotated_width = picture.size or (0, 0)
    is_turned = picture.size == (width, height)
    return UserError(
        f"{picture.file_name} shows as {width} x {height}, but {origin} has it as "
        f"{annotated_width} x {annotated_height}, so its labels would miss.",
        advice_on_turning(picture.file_name)
        if is_turned
        else "It was resized after it was labelled.",
    )
