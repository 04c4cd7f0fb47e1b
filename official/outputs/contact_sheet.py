"""A page of examples as the network gets them, on which wrong labels show at a glance."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from official import files
from official.arithmetic import ceil_div

__all__ = ["Tile", "draw"]

_COLUMNS = 6
_TILE = 256  # The side of the square that each picture is fitted into.
_GAP = 8
_LINE = 18  # The height of a line of text.
_CELL_WIDTH = _TILE + _GAP
_CELL_HEIGHT = _TILE + 2 * _LINE + _GAP


class Tile(NamedTuple):
    """A picture, and the two lines below it."""

    picture: Image.Image
    caption: str
    origin: str  # Its split and its file.


def write(path: Path, sheet: Image.Image) -> None:
    with files.replacing(path) as partial:
        sheet.save(partial, compress_level=1)


def draw(tiles: Sequence[Tile], legend: Mapping[str, np.ndarray]) -> Image.Image:
    """Lays the tiles out in rows, and below them the name that goes with each colour.

    Args:
        tiles: There may be none.
        legend: For each name, its red, green and blue.
    """
    tiles_height = ceil_div(len(tiles), _COLUMNS) * _CELL_HEIGHT
    legend_height = ceil_div(len(legend), _COLUMNS) * _LINE
    size = (_GAP + _COLUMNS * _CELL_WIDTH, 2 * _GAP + tiles_height + legend_height)
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    pen.font = ImageFont.load_default(size=14)

    for index, tile in enumerate(tiles):
        left, top = _corner(index, _CELL_HEIGHT)
        picture = _fitted(tile.picture)
        sheet.paste(picture, (left, top))
        top += picture.height + 1
        pen.text((left, top), shortened(pen, tile.caption), fill="black")
        top += _LINE if tile.caption else 0
        pen.text((left, top), shortened(pen, tile.origin), fill="dimgray")

    for index, (name, colour) in enumerate(legend.items()):
        left, top = _corner(index, _LINE)
        top += tiles_height
        pen.rectangle((left, top + 2, left + 24, top + _LINE - 3), fill=tuple(colour.tolist()))
        pen.text((left + 30, top), shortened(pen, name, _TILE - 30), fill="black")
    return sheet


def _corner(index: int, row_height: int) -> tuple[int, int]:
    row, column = divmod(index, _COLUMNS)
    return _GAP + column * _CELL_WIDTH, _GAP + row * row_height


def _fitted(picture: Image.Image) -> Image.Image:
    """Small images keep their blocky pixels, which is all that the network gets of them."""
    scale = _TILE / max(picture.size)
    width, height = (max(round(scale * side), 1) for side in picture.size)
    resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
    return picture.resize((width, height), resampling)


def shortened(pen: ImageDraw.ImageDraw, text: str, width: int = _TILE) -> str:
    """One line that fits, with its middle left out if need be."""
    text = " ".join(text.encode(errors="replace").decode().split())
    if pen.textlength(text) <= width:
        return text
    cuts = (f"{text[:length]}...{text[-2 * length :]}" for length in range(width // 12, 0, -1))
    return next(cut for cut in cuts if pen.textlength(cut) <= width)
