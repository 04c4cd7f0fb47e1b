"""Writes an image in each form that cameras, scanners and editors save."""

import itertools
import struct
import zlib

import numpy as np
import tifffile
from PIL import Image

from tests.datasets.writers import save
from tests.reference import photographs

# By PNG's colour type: its channels, and the bits that each may have.
_PNG_TYPES = {
    0: (1, [1, 2, 4, 8, 16]),
    2: (3, [8, 16]),
    3: (1, [1, 2, 4, 8]),
    4: (2, [8, 16]),
    6: (4, [8, 16]),
}
# An interlaced PNG's passes: the first row and column, and the steps between rows and columns.
_ADAM7 = [
    (0, 0, 8, 8),
    (0, 4, 8, 8),
    (4, 0, 8, 4),
    (0, 2, 4, 4),
    (2, 0, 4, 2),
    (0, 1, 2, 2),
    (1, 0, 2, 1),
]
# By EXIF's orientation: what makes the stored pixels of the upright ones.
_STORED = {
    2: Image.FLIP_LEFT_RIGHT,
    3: Image.ROTATE_180,
    4: Image.FLIP_TOP_BOTTOM,
    5: Image.TRANSPOSE,
    6: Image.ROTATE_90,
    7: Image.TRANSVERSE,
    8: Image.ROTATE_270,
}


def _chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def _png(colour_type, bits, variant):
    """Pillow writes neither interlaced PNGs nor most of the depths."""
    random = np.random.RandomState(0)
    samples = random.randint(2**bits, size=(13, 19, _PNG_TYPES[colour_type][0]))
    is_interlaced = variant == "interlaced"
    header = struct.pack(">IIBBBBB", 19, 13, bits, colour_type, 0, 0, is_interlaced)
    chunks = {b"IHDR": header, b"gAMA": struct.pack(">I", 100_000)}
    if colour_type == 3:
        chunks[b"PLTE"] = random.bytes(3 * 2**bits)
    if variant == "transparent":
        one_colour = samples[0, 0].astype(">u2").tobytes()
        chunks[b"tRNS"] = random.bytes(2**bits) if colour_type == 3 else one_colour
    rows = [
        b"\0" + np.packbits(row[..., None] >> np.arange(bits)[::-1] & 1).tobytes()
        for top, left, down, across in (_ADAM7 if is_interlaced else [(0, 0, 1, 1)])
        for row in samples[top::down, left::across]
    ]
    chunks |= {b"IDAT": zlib.compress(b"".join(rows)), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(itertools.starmap(_chunk, chunks.items()))


def write(folder):
    """Returns the paths. Those called `turned_*` all show one upright picture."""
    with Image.open(photographs.JPEGS[0]) as whole:
        photo = whole.resize((90, 60))
    for orientation in range(9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        stored = photo.transpose(_STORED[orientation]) if orientation in _STORED else photo
        save(folder / f"turned_{orientation}.jpg", stored, exif=exif, quality=95)
    for mode in ("L", "CMYK"):
        save(folder / f"{mode}.jpg", photo.convert(mode))
    for ending in ("bmp", "webp"):
        save(folder / f"photo.{ending}", photo)
    save(folder / "one_clear_colour.png", photo.convert("P"), transparency=0)
    save(folder / "pages.tiff", photo, save_all=True, append_images=[photo.rotate(180)])
    deep = np.random.RandomState(0).randint(2**16, size=(13, 19, 3), dtype=np.uint16)
    tifffile.imwrite(folder / "deep_rgb.tiff", deep, photometric="rgb")
    for name, order in (("little", "<"), ("big", ">")):
        tifffile.imwrite(folder / f"deep_{name}_endian.tif", deep[..., 0], byteorder=order)
    for colour_type, (_, depths) in _PNG_TYPES.items():
        variants = ["plain", "interlaced"] + ["transparent"] * (colour_type < 4)
        for bits, variant in itertools.product(depths, variants):
            path = folder / f"type{colour_type}_{bits}_bits_{variant}.png"
            path.write_bytes(_png(colour_type, bits, variant))
    return sorted(folder.iterdir())
