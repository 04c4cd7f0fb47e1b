"""The one image reader: any file comes out as a viewer shows it, or is refused by name."""

import contextlib
import functools
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps, UnidentifiedImageError

from official import files
from official.datasets import binary, exif, fetching, jpeg, png
from official.errors import FIX_OR_REMOVE, UserError

__all__ = ["decode_rgb", "decode_without_python", "load_rgb", "read", "read_rgb"]

MAX_PIXELS = 100_000_000
OUTLIERS = 0.001  # This fraction of an image's values, at either end, may be hot or dead pixels.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_BMP_SIDES, _BMP_DEPTH = 18, 28  # Their places in the file.
File = str | bytes | Path
ReadContent = Callable[[File, bytes], np.ndarray]  # As `read_rgb`, given a name and the bytes.

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Ours is the limit.


@contextlib.contextmanager
def opened(file: File, page: int = 0, content: bytes | None = None) -> Iterator[Image.Image]:
    """Opens an image by its content, whatever its name says. Any fault in it is a `UserError`."""
    name = os.fsdecode(file)
    try:
        with (
            files.open_bytes(name) if content is None else io.BytesIO(content) as stream,
            Image.open(stream, formats=_FORMATS) as image,
        ):
            if page:
                image.seek(page)
            check_size(name, image.height, image.width)
            yield image
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except UnidentifiedImageError:
        raise UserError(f"{name} is empty or not an image.", advice=FIX_OR_REMOVE) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"{name} cannot be read ({reason}).", advice=FIX_OR_REMOVE) from None


def check_size(name: str, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large(name)


def _too_large(name: str) -> UserError:
    return UserError(
        f"{name} is larger than the limit of {MAX_PIXELS:,} pixels.", advice="Shrink it."
    )


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied, from the header alone."""
    # Pillow decodes a whole PNG to look for EXIF at its end, and turns a TIFF by itself.
    has_tag = image.format != "TIFF" and ("exif" in image.info or "xmp" in image.info)
    orientation = image.getexif().get(exif.ORIENTATION_TAG, 0) if has_tag else 0
    return int(orientation) if orientation in range(2, 9) else exif.UPRIGHT


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The height and width that a viewer shows, from the header alone."""
    is_swapped = exif.swaps_sides(orientation_of(image))
    return (image.width, image.height) if is_swapped else (image.height, image.width)


def is_deep(file: File, content: bytes | None = None) -> bool:
    """Whether it has more than 8 bits a channel, which Pillow hides for colour."""
    with opened(file, content=content) as image:
        return image.mode.startswith(("I", "F")) or ";16" in str(getattr(image, "tile", ""))


def read(file: File, page: int = 0, content: bytes | None = None) -> np.ndarray:
    """Returns upright pixels as [height, width, 1 or 3]: uint16 for 16-bit grey, else uint8."""
    with opened(file, page, content) as stored:
        pixels = pixels_of(stored)
        return pixels if pixels.dtype == np.uint8 else as_16_bits(pixels)


def pixels_of(stored: Image.Image) -> np.ndarray:
    """Returns [height, width, 1 or 3], upright and over white. Deep grey keeps its values."""
    image = ImageOps.exif_transpose(stored)
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)[..., None]
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    pixels = np.asarray(image.convert("L" if grey else "RGB"))
    return pixels[..., None] if grey else pixels


def read_rgb(file: File, content: bytes | None = None) -> np.ndarray:
    """Returns uint8 [height, width, 3]. The range of a 16-bit image is scaled, not clipped.

    Args:
        file: The image's path, or what messages call it if `content` is given.
        content: The file's bytes, if they are read already.
    """
    return as_rgb(read(file, content=content))


def as_rgb(pixels: np.ndarray) -> np.ndarray:
    """From uint8 or uint16 [height, width, 1 or 3] to uint8 [height, width, 3]."""
    if pixels.dtype == np.uint16:
        pixels = np.rint(pixels / 257).astype(np.uint8)
    if pixels.shape[-1] == 1:
        return pixels.repeat(3, axis=-1)
    return pixels.copy()  # Pillow's arrays are read-only.


def load_rgb(path: tf.Tensor) -> tf.Tensor:
    """`read_rgb` for `tf.data`.

    Args:
        path: A string tensor [].
    """
    return decode_rgb(fetching.read_file(path), path)


def decode_rgb(content: tf.Tensor, name: tf.Tensor) -> tf.Tensor:
    """`read_rgb` for `tf.data`. Usual JPEGs and PNGs need no Python lock; others go to Pillow.

    Args:
        content: The file's bytes, a string tensor [].
        name: What messages call it, a string tensor [].
    """
    with explaining_faults(content, name):
        header = jpeg.read_header(content, MAX_PIXELS)
        pixels = tf.cond(
            header.is_plain,
            lambda: jpeg.decode(content, header),
            lambda: decode_other_than_plain_jpeg(content, name),
        )
    return tf.ensure_shape(pixels, [None, None, 3])


def decode_other_than_plain_jpeg(
    content: tf.Tensor,
    name: tf.Tensor,
    read_unusual: Callable[[str], np.ndarray] | None = None,
    read_content: ReadContent = read_rgb,
) -> tf.Tensor:
    """The rest of `decode_rgb`, for a caller that has read the JPEG header itself.

    `read_unusual` stands in for Pillow, and gets the file's name. Without it, `read_content` does.
    """

    def read_named(path: np.ndarray) -> np.ndarray:
        assert read_unusual is not None
        return read_unusual(os.fsdecode(np.asarray(path, object).item()))

    def with_pillow() -> tf.Tensor:
        if read_unusual:
            return tf.numpy_function(read_named, [name], tf.uint8, stateful=False, name="portable")
        read = functools.partial(_read_content, read=read_content)
        return tf.numpy_function(read, [content, name], tf.uint8, stateful=False, name="portable")

    header = png.read_header(content, MAX_PIXELS)
    is_plain_png = header.is_plain & (header.bit_depth <= 8)
    with explaining_faults(content, name):
        pixels = tf.cond(is_plain_png, lambda: png.decode(content, header), with_pillow)
    return tf.ensure_shape(pixels, [None, None, 3])


def decode_without_python(
    content: tf.Tensor, pixel_range: Sequence[float] | None = None
) -> tf.Tensor:
    """From a file's bytes to the uint8 [height, width, 3] that prediction sees, for a SavedModel.

    It takes usual JPEGs and PNGs, and BMPs of 24 bits. Any other file fails the graph, since
    TensorFlow's decoders would ignore its orientation, transparency or size.

    Args:
        content: A string tensor [].
        pixel_range: Black and white in PNGs of 16 bits. Without it, those fail too.
    """

    def other_than_plain_jpeg() -> tf.Tensor:
        header = png.read_header(content, MAX_PIXELS)
        return tf.cond(
            header.is_whole,
            lambda: _decode_any_png(content, header, pixel_range),
            lambda: _decode_bmp(content),
        )

    header = jpeg.read_header(content, MAX_PIXELS)
    pixels = tf.cond(header.is_plain, lambda: jpeg.decode(content, header), other_than_plain_jpeg)
    return tf.ensure_shape(pixels, [None, None, 3])


def _decode_any_png(
    content: tf.Tensor, header: png.Header, pixel_range: Sequence[float] | None
) -> tf.Tensor:
    orientation = tf.cond(header.is_plain, lambda: exif.UPRIGHT, lambda: png.orientation(content))
    is_deep = header.bit_depth > 8
    is_deep_grey_or_upright_rgb = (header.colour_type == png.GREY) | (
        (header.colour_type == png.RGB) & header.is_plain
    )
    can_scale = is_deep_grey_or_upright_rgb & (pixel_range is not None)
    orientation = _only_if(orientation != exif.UNREADABLE, orientation)
    content = _only_if(~is_deep | can_scale, content)

    def scaled() -> tf.Tensor:
        black, white = pixel_range or (0, 1)
        values = tf.cast(tf.io.decode_png(content, channels=3, dtype=tf.uint16), tf.float32)
        fractions = (values - black) / (white - black)
        # An image that is over twice as bright as white is on another scale.
        too_bright = tf.reduce_mean(tf.cast(fractions > 2, tf.float32))
        fractions = tf.clip_by_value(_only_if(too_bright <= OUTLIERS, fractions), 0, 1)
        return tf.cast(tf.round(255 * fractions), tf.uint8)

    def unscaled() -> tf.Tensor:
        has_clear_colours = png.has_clear_colours(content)
        # TensorFlow garbles grey of fewer than 8 bits when it adds an alpha channel.
        would_be_garbled = has_clear_colours & header.is_grey() & (header.bit_depth < 8)
        checked = _only_if(~would_be_garbled, content)
        return tf.cond(
            has_clear_colours,
            lambda: png.decode_over_white(checked),
            lambda: png.decode(checked, header),
        )

    pixels = tf.cond(is_deep, scaled, unscaled)
    return exif.turn_upright(pixels, orientation)


def _decode_bmp(content: tf.Tensor) -> tf.Tensor:
    sides = tf.io.decode_raw(binary.part(content, _BMP_SIDES, 8), tf.int32, fixed_length=8)
    fits = tf.abs(tf.reduce_prod(tf.cast(sides, tf.int64))) <= MAX_PIXELS
    is_bmp = binary.part(content, 0, 2) == b"BM"
    has_24_bits = binary.part(content, _BMP_DEPTH, 2) == b"\x18\0"
    return tf.io.decode_bmp(_only_if(is_bmp & has_24_bits & fits, content), channels=3)


def _only_if(is_readable: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    refusal = (
        f"This is no whole JPEG, PNG or BMP in grey or RGB, with at most {MAX_PIXELS:,} pixels "
        "and the depth of the training images. Decode it yourself, and call `serve`."
    )
    with tf.control_dependencies([tf.debugging.Assert(is_readable, [refusal])]):
        return tf.identity(value)


@contextlib.contextmanager
def explaining_faults(content: tf.Tensor, name: tf.Tensor) -> Iterator[None]:
    """Outside a graph, has Pillow say why a decoder failed. TensorFlow's own errors say little."""
    try:
        yield
    except tf.errors.OpError:
        _read_content(content, name)
        raise


def _read_content(
    content: np.ndarray, name: np.ndarray, read: ReadContent = read_rgb
) -> np.ndarray:
    return read(np.asarray(name, object).item(), np.asarray(content, object).item())


def as_16_bits(values: np.ndarray) -> np.ndarray:
    """Whole numbers stay as they are, and floats between 0 and 1 fill the range."""
    if values.dtype.kind == "f" and values.max(initial=0) <= 1:
        values = values * 65535
    elif values.dtype.kind == "f" and values.max() < 16 and (values % 1).any():
        raise ValueError("its floats pass 1, but are too small to round; scale them to 0 to 1")
    if not (values.min(initial=0) >= 0 and values.max(initial=0) <= 65535):
        raise ValueError("its values do not fit 16 bits")
    return (
        np.rint(values).astype(np.uint16) if values.dtype.kind == "f" else values.astype(np.uint16)
    )
