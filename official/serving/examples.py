"""The inputs that an export is checked on. They are the same every time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy
import tensorflow as tf
from PIL import ExifTags, Image

from official.training.serving import ImageServing, Serving

_ROWS = 2
_FREE_SIZE = 128  # Of an axis whose size is not fixed.
_USUAL_SIDE = 32  # For a model without an --image_size.
_BLUR = 2  # In pixels.
_QUARTER_TURN = 6  # As an EXIF orientation.


def made_up(spec: tf.TensorSpec) -> tf.Tensor:
    """Returns a batch that fits `spec`."""
    sizes = [None] if spec.shape.rank is None else spec.shape.as_list()
    shape = [size or (_FREE_SIZE if axis else _ROWS) for axis, size in enumerate(sizes)]
    if spec.dtype == tf.string:
        return tf.fill(shape, "")
    fractions = np.random.default_rng(0).random(shape)
    return tf.cast(fractions if spec.dtype.is_floating else fractions.round(), spec.dtype)


def rows(serving: Serving, size: Sequence[int] | None = None) -> Sequence[np.ndarray]:
    """Returns rows of `serving.input`. `size` is the one height and width that images may have."""
    if (given := serving.examples()) is not None:
        return given
    spec = serving.input
    if not isinstance(serving, ImageServing):
        return list(np.asarray(made_up(spec)))
    images = [_patches(*sides, spec.shape[-1] or 3) for sides in _sizes(serving, size)]
    if spec.dtype != tf.uint8 and "std" in serving.facts:  # They have another scale.
        mean, deviation = serving.facts["mean"], serving.facts["std"]
        images = [mean + (image / 255 - 0.5) * deviation for image in images]
    return [tf.saturate_cast(image, spec.dtype).numpy() for image in images]


def takes_usual_images(serving: Serving) -> bool:
    """Whether its inputs are 8-bit grey or RGB images, which any decoder gives."""
    if not isinstance(serving, ImageServing):
        return False
    return serving.input.dtype == tf.uint8 and serving.input.shape[-1] in (None, 1, 3)


def write_files(serving: Serving, folder: Path, size: Sequence[int] | None = None) -> list[Path]:
    """Writes images as people have them: turned, translucent, and as deep as the run's were."""
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = _QUARTER_TURN
    wide, tall, tiny = _sizes(serving, size)

    def stored_turned(height: int, width: int, channels: int) -> Image.Image:
        return Image.fromarray(_patches(width, height, channels).astype(np.uint8))

    stored_turned(*wide, 3).save(folder / "turned.jpg", exif=turned)
    stored_turned(*tall, 4).save(folder / "translucent.png", exif=turned)
    grey = _patches(*tiny, channels=1)[..., 0]
    if scale := serving.facts.get("pixel_range"):
        deep = np.interp(grey, [0, 255], scale).clip(0, 2**16 - 1)
        Image.fromarray(deep.astype(np.uint16)).save(folder / "grey.png")
    else:
        Image.fromarray(grey.astype(np.uint8)).save(folder / "grey.png")
    return sorted(folder.iterdir())


def _sizes(serving: Serving, size: Sequence[int] | None) -> list[tuple[int, int]]:
    """A wide image that is shrunk, a tall one that is enlarged, and a tiny one. Sides are odd."""
    side = getattr(serving.settings, "image_size", None) or _USUAL_SIDE
    free_sizes = [(side * 4 // 3, 2 * side), (side * 3 // 2, side * 3 // 4), (13, 18)]
    height, width = size or serving.input.shape[1:3]
    return [(height or rows | 1, width or columns | 1) for rows, columns in free_sizes]


def _patches(height: int, width: int, channels: int) -> np.ndarray:
    """Smooth light and dark patches, from 0 to 255. Noise would look like flat grey."""
    noise = np.random.default_rng(channels).normal(size=(height, width, channels))
    smooth = scipy.ndimage.gaussian_filter(noise, _BLUR, axes=(0, 1))
    return np.clip(128 + 100 * smooth / smooth.std(), 0, 255)
