"""Images whose size is known before their pixels, so that a crop need not decode the rest."""

import abc
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from official.datasets import images, jpeg, jpeg_headers
from official.datasets.entries import Entries
from official.datasets.jpeg import Resize
from official.datasets.source import Example, FilePart, Source
from official.datasets.windows import Window

__all__ = [
    "Croppable",
    "Decoded",
    "Encoded",
    "ImageSource",
    "Transform",
    "as_croppable",
    "map_image",
]


class Croppable(abc.ABC):
    """An upright image, from which windows can be taken.

    Attributes:
        size: int32 [2], its height and width.
    """

    size: tf.Tensor

    @abc.abstractmethod
    def whole(self) -> tf.Tensor:
        """Returns uint8 [height, width, channels]."""

    @abc.abstractmethod
    def crop(self, window: Window) -> tf.Tensor:
        """Returns exactly the pixels of `whole` that lie in a window.

        Args:
            window: The part to take.
        """

    def resized_crop(self, window: Window, size: tf.Tensor, resize: Resize) -> tf.Tensor:
        """Brings a window to a size, for training. A JPEG's decoder does a part of the shrinking.

        Args:
            window: The part to take.
            size: int32 [2], the height and width of the result.
            resize: From uint8 pixels and a size to uint8 pixels of that size.
        """
        return resize(self.crop(window), size)


class Decoded(Croppable):
    """An image in memory.

    Args:
        pixels: uint8 [..., height, width, channels].
    """

    def __init__(self, pixels: tf.Tensor) -> None:
        self._pixels = tf.convert_to_tensor(pixels)
        self.size = tf.shape(pixels)[-3:-1]

    def whole(self) -> tf.Tensor:
        return self._pixels

    def crop(self, window: Window) -> tf.Tensor:
        return window.cut(self._pixels)


def as_croppable(image: tf.Tensor | Croppable) -> Croppable:
    """Wraps pixels, and returns any other image as it is.

    Args:
        image: uint8 [..., height, width, channels], or a `Croppable`.
    """
    return image if isinstance(image, Croppable) else Decoded(image)


class Encoded(Croppable):
    """An image file, as RGB. A plain JPEG is decoded on demand, and any other file at once.

    Args:
        content: The file's bytes, a string [].
        name: What messages call it, a string [].
        read_unusual: From `name`, which is then a path, to uint8 [height, width, 3]. It reads the
            files that TensorFlow cannot, in place of `images.read_rgb`.
        read_content: The same from `name` and the bytes, for an image that is no file of its own.
    """

    def __init__(
        self,
        content: tf.Tensor,
        name: tf.Tensor,
        read_unusual: Callable[[str], np.ndarray] | None = None,
        read_content: images.ReadContent = images.read_rgb,
    ) -> None:
        self._content = content
        self._name = name
        with images.explaining_faults(content, name):
            self._header = jpeg_headers.of(content)
        pixels = tf.cond(
            self._header.is_plain,
            lambda: tf.zeros([0, 0, 3], tf.uint8),
            lambda: images.decode_other_than_plain_jpeg(content, name, read_unusual, read_content),
        )
        self._other = Decoded(pixels)
        self.size = tf.where(self._header.is_plain, self._header.size, self._other.size)

    def whole(self) -> tf.Tensor:
        return self._choose(lambda: jpeg.decode(self._content, self._header), self._other.whole)

    def crop(self, window: Window) -> tf.Tensor:
        return self._choose(
            lambda: jpeg.crop(self._content, self._header, window),
            lambda: self._other.crop(window),
        )

    def resized_crop(self, window: Window, size: tf.Tensor, resize: Resize) -> tf.Tensor:
        return self._choose(
            lambda: jpeg.resized_crop(self._content, self._header, window, size, resize),
            lambda: self._other.resized_crop(window, size, resize),
        )

    def _choose(
        self, from_jpeg: Callable[[], tf.Tensor], from_other: Callable[[], tf.Tensor]
    ) -> tf.Tensor:
        with images.explaining_faults(self._content, self._name):
            pixels = tf.cond(self._header.is_plain, from_jpeg, from_other)
        return tf.ensure_shape(pixels, [None, None, 3])


class ImageSource(Source):
    """A source whose examples have an "image" that can be cropped before it is decoded."""

    @abc.abstractmethod
    def open(self, index: tf.Tensor) -> tuple[Croppable, Example]:
        """Returns an example's image, and its other fields.

        Args:
            index: int64 [], from 0 to below the length.
        """

    def example(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        image, fields = self.open(index)
        return {"image": image.whole(), **fields}


# From an example's image, its other fields and its key to a new example.
Transform = Callable[[Croppable, Example, tf.Tensor], Example]


def map_image(source: Source, transform: Transform) -> Source:
    """Like `Source.map`, but the transform gets the "image" undecoded where the source has it so.

    Args:
        source: Any source whose examples have an "image".
        transform: From the image, the other fields and the key to an example, inside `tf.data`.
    """
    if isinstance(source, ImageSource):
        return _Transformed(source, transform)

    def from_pixels(example: Example, key: tf.Tensor) -> Example:
        fields = {name: value for name, value in example.items() if name != "image"}
        return transform(Decoded(example["image"]), fields, key)

    return source.map(from_pixels)


class _Transformed(Source):
    def __init__(self, source: ImageSource, transform: Transform) -> None:
        self._source = source
        self._transform = transform

    def __len__(self) -> int:
        return len(self._source)

    def example(self, index: tf.Tensor, key: tf.Tensor) -> Example:
        image, fields = self._source.open(index)
        return self._transform(image, fields, key)

    def peek(self, index: int | tf.Tensor) -> Example:
        """Decodes the whole image, so that damage shows wherever a later crop may meet it."""
        image, fields = self._source.open(tf.convert_to_tensor(index, tf.int64))
        return self._transform(Decoded(image.whole()), fields, tf.zeros([2], tf.int64))

    def as_read(self) -> Source:
        return self._source

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def manifest_entries(self) -> Entries:
        return self._source.manifest_entries()

    def name(self, index: int) -> str:
        return self._source.name(index)

    def file_of(self, index: int) -> FilePart | None:
        return self._source.file_of(index)
