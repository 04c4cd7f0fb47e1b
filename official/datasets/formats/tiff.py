"""Reads a TIFF by its own metadata, which says which pages are channels and which are slices.

A plane is one picture with all its channels. Its pages are looked up in an index that is made once
for each file, since a TIFF itself only leads from each page to the next.
"""

import functools
import logging
import math
from typing import NamedTuple

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from official import files
from official.datasets import images

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # What matters comes as an exception.

# Classic TIFF and BigTIFF, each in both byte orders.
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_VALUES = 4 * images.MAX_PIXELS  # In one plane.

_MAX_UNNAMED_CHANNELS = 16


class Plane(NamedTuple):
    """The values of a plane as they are stored."""

    values: np.ndarray  # [height, width, channels]
    palette: np.ndarray | None = None  # uint8 [indices, 3], if the values are indices into one.
    no_data: float = 0  # The value that a GeoTIFF has where nothing was measured.


class _Place(NamedTuple):
    """Where a plane lies."""

    first_page: int  # Its number in the file.
    directories: tuple[int, ...]  # The offset of each page's tags.
    # An ImageJ stack may have one directory, and the other pages' values right after the first's.
    pages_past_directory: tuple[int, ...] = ()
    has_channels_as_width: bool = False


def count_planes(path: str) -> int:
    return len(_places(path))


def first_page(path: str, number: int) -> int:
    return _places(path)[number].first_page


def read(path: str, number: int) -> Plane | None:
    """Returns None for a plane that needs a viewer's conversions, such as one in CMYK."""
    place = _places(path)[number]
    with files.open_bytes(path) as file, tifffile.TiffFile(file) as tiff:
        pages = [_page_at(tiff, offset) for offset in place.directories]
        page = pages[0]
        images.check_size(path, page.imagelength, page.imagewidth)
        if page.size * max(len(pages), len(place.pages_past_directory)) > MAX_VALUES:
            raise ValueError(f"one picture in it has more than {MAX_VALUES:,} values")
        if len(pages) == 1 and not place.pages_past_directory and _needs_a_viewer(page):
            return None
        stored = [_past_directory(tiff, page, count) for count in place.pages_past_directory]
        stored = stored or [each.asarray() for each in pages]
        has_palette = page.photometric == PHOTOMETRIC.PALETTE and len(stored) == 1
        palette = _palette(page) if has_palette else None
        no_data = float(page.tags.valueof("GDAL_NODATA") or 0)

    if place.has_channels_as_width:
        return Plane(np.stack(stored))
    if "S" not in page.axes:  # TIFF calls the channels within a page its samples.
        return Plane(np.stack(stored, axis=-1), palette, no_data)
    channels_last = [np.moveaxis(values, page.axes.index("S"), -1) for values in stored]
    return Plane(np.concatenate(channels_last, axis=-1), no_data=no_data)


def _places(path: str) -> list[_Place]:
    return _index(path, files.stamp(path))


@functools.lru_cache(maxsize=1 << 14)
def _index(path: str, version: tuple[object, ...]) -> list[_Place]:
    """`version` only keeps a file that has changed from getting its old index."""
    with files.open_bytes(path) as file, tifffile.TiffFile(file) as tiff:
        if not tiff.pages:
            raise ValueError("it is cut off before its first page")
        # Thumbnails and the smaller levels of a pyramid repeat a picture.
        whole = [s for s in tiff.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
        places = [place for series in whole or tiff.series for place in _places_in(tiff, series)]
    # tifffile groups pages of one size, which need not be neighbours.
    return sorted(places, key=lambda place: place.first_page)


def _places_in(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> list[_Place]:
    if series.keyframe.imagedepth > 1:
        raise ValueError("it is tiled in three dimensions; save it as a stack of pages")
    num_pages = series.size // series.keyframe.size
    if series.is_truncated:
        if series.nbytes > tiff.filehandle.size:
            raise ValueError("it is cut off")
        directory = (series.keyframe.offset,)
        return [_Place(0, directory, tuple(row)) for row in _pages_by_plane(series, num_pages)]

    pages = [page for page in series.pages if page is not None and page.parent is tiff]
    if len(pages) != num_pages:
        raise ValueError("some of its pages are missing, or lie in other files")
    if _has_channels_as_width(series):
        return [_Place(0, tuple(page.offset for page in pages), has_channels_as_width=True)]
    return [
        _Place(pages[row[0]].index, tuple(pages[number].offset for number in row))
        for row in _pages_by_plane(series, num_pages)
    ]


def _pages_by_plane(series: tifffile.TiffPageSeries, num_pages: int) -> list[list[int]]:
    """Returns page numbers as [planes, channels]. Any axis but "C" goes from plane to plane."""
    numbers = np.arange(num_pages)
    axis = series.axes.find("C")
    pages_before = math.prod(series.shape[:axis])
    if axis < 0 or num_pages % (pages_before * series.shape[axis]):
        return numbers[:, None].tolist()
    grid = numbers.reshape(pages_before, series.shape[axis], -1)
    return grid.swapaxes(1, 2).reshape(-1, series.shape[axis]).tolist()


def _has_channels_as_width(series: tifffile.TiffPageSeries) -> bool:
    """Told nothing else, tifffile writes [height, width, 5] as pages that are five pixels wide."""
    if series.axes == "QYX":
        *sides, channels = series.shape
        return channels <= _MAX_UNNAMED_CHANNELS and channels < min(sides)
    return series.axes == "YXC" and "S" not in series.keyframe.axes


def _page_at(tiff: tifffile.TiffFile, offset: int) -> tifffile.TiffPage:
    tiff.filehandle.seek(offset)
    return tifffile.TiffPage(tiff, index=0)


def _past_directory(tiff: tifffile.TiffFile, page: tifffile.TiffPage, count: int) -> np.ndarray:
    assert page.dtype is not None
    tiff.filehandle.seek(page.dataoffsets[0] + count * page.nbytes)
    values = tiff.filehandle.read_array(tiff.byteorder + page.dtype.char, page.size)
    return values.reshape(page.shape)


def _needs_a_viewer(page: tifffile.TiffPage) -> bool:
    if page.samplesperpixel == 1 and page.photometric != PHOTOMETRIC.PALETTE:
        is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE
        is_plain = page.bitspersample > 8 or (page.bitspersample in (1, 8) and not is_inverted)
    else:
        is_plain = page.photometric <= PHOTOMETRIC.PALETTE
    is_turned = page.tags.valueof("Orientation", 1) != 1
    return is_turned or not is_plain


def _palette(page: tifffile.TiffPage) -> np.ndarray:
    """The standard asks for 16 bits, but some programs write 8."""
    colours = np.asarray(page.colormap).T
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
