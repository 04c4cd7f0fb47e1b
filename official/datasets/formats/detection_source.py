"""Makes a `Source` of images with annotated objects, whatever format they were read from."""

import marshal
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from official.datasets import fetching, file_hashes, folder_flags, hashing
from official.datasets.cropping import Croppable, Encoded, ImageSource, as_croppable
from official.datasets.entries import Entries, cached
from official.datasets.formats import pixel_range
from official.datasets.formats.objects import Box, ImageLoader, Picture
from official.datasets.source import Example, FilePart, digest, on_host

__all__ = ["DetectionSource"]

_UNKNOWN_SIZE = (0, 0)  # No image has this size, so an image that could not be measured fails.


class FileLoader:
    """The `ImageLoader` of image files. `black_and_white` is what `pixel_range.measure` returns."""

    def __init__(self, paths: Sequence[str], black_and_white: Sequence[float] | None) -> None:
        self.paths = paths
        self._path_tensor = on_host([p.encode(errors="surrogateescape") for p in paths], tf.string)
        self._read_unusual = pixel_range.reader(
            black_and_white, folder_flags.current().convert_images
        )

    def __call__(self, index: tf.Tensor) -> Encoded:
        path = tf.gather(self._path_tensor, index)
        return Encoded(fetching.read_file(path), path, self._read_unusual)


class DetectionSource(ImageSource):
    """Images with their objects. Crowds are left out of examples, and stay in `pictures`.

    An example has:
        "image": uint8 [height, width, 3].
        "boxes": float32 [objects, 4], as left, top, right and bottom in pixels.
        "labels": int32 [objects].
        "masks": uint8 [objects, height, width] of zeros and ones, only with `masks`.
        "picture": The example's index in `pictures`, by which evaluation finds its annotations.

    Args:
        pictures: The annotations of each image.
        pixels: Loads the image of a picture, given its index.
        labels: The class label for each category id.
        masks: Whether examples have "masks".
    """

    def __init__(
        self,
        pictures: Sequence[Picture],
        pixels: ImageLoader,
        labels: Mapping[int, int],
        masks: bool,
    ) -> None:
        self.pictures = pictures
        self.labels = labels
        self._load_image = pixels
        self._with_masks = masks

        # The objects of all pictures form one table. Picture i has rows starts[i] to starts[i + 1].
        objects = []
        row_starts = [0]
        for picture in pictures:
            objects += picture.single_objects()
            row_starts.append(len(objects))
        starts = np.array(row_starts, np.int64)

        corners = _corners([thing.box for thing in objects])
        object_labels = np.array([labels[thing.category] for thing in objects], np.int32)
        sizes = [picture.size or _UNKNOWN_SIZE for picture in pictures]
        image_sizes = np.array(sizes, np.int32).reshape(-1, 2)

        stated_corners = _corners([thing.stated_box or thing.box for thing in objects])
        self._fingerprint = digest([starts, stated_corners, object_labels, image_sizes])
        self._starts = on_host(starts)
        self._corners = on_host(corners)
        self._object_labels = on_host(object_labels)
        self._image_sizes = on_host(image_sizes)

    def __len__(self) -> int:
        return len(self.pictures)

    def open(self, index: tf.Tensor) -> tuple[Croppable, Example]:
        image = as_croppable(self._load_image(index))
        rows = slice(self._starts[index], self._starts[index + 1])

        has_annotated_size = tf.reduce_all(image.size == self._image_sizes[index])
        size_check = tf.Assert(has_annotated_size, ["its size is not the annotated one"])
        with tf.control_dependencies([size_check]):
            fields = {"boxes": self._corners[rows], "labels": self._object_labels[rows]}
            if self._with_masks:  # They are drawn at the annotated size, which could be any.
                masks = tf.numpy_function(
                    self._draw_masks, [index], tf.uint8, stateful=False, name="portable"
                )
                fields["masks"] = tf.ensure_shape(masks, [None, None, None])
        fields["picture"] = index
        return image, fields

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached
    def manifest_entries(self) -> Entries:
        """An example's label is a hash of its objects."""
        if not isinstance(self._load_image, FileLoader):
            return super().manifest_entries()
        paths = self._load_image.paths
        labels = np.array(list(map(self._hash_of_objects, self.pictures)), np.uint64)
        return Entries.of("files", paths, file_hashes.of_files(paths), hashing.as_text(labels))

    def _hash_of_objects(self, picture: Picture) -> int:
        objects = [
            (
                self.labels.get(thing.category),
                tuple(map(float, thing.box)),
                float(thing.area or 0),
                bool(thing.is_crowd),
                thing.is_difficult,
                thing.segmentation if self._with_masks else None,
            )
            for thing in picture.things
        ]
        # This version writes equal values as equal bytes, and is quick for COCO's polygons.
        return hashing.of_bytes(marshal.dumps(objects, 2))

    def file_of(self, index: int) -> FilePart | None:
        loader = self._load_image
        return (loader.paths[index], None) if isinstance(loader, FileLoader) else None

    def name(self, index: int) -> str:
        return self.pictures[index].file_name

    def _draw_masks(self, index: int) -> np.ndarray:
        picture = self.pictures[index]
        height, width = picture.size or _UNKNOWN_SIZE
        masks = [thing.mask(height, width) for thing in picture.single_objects()]
        # The reshape gives an image with no objects its three axes.
        return np.array(masks, np.uint8).reshape(len(masks), height, width)


def _corners(boxes: Sequence[Box]) -> np.ndarray:
    """Returns float32 [boxes, 4], as left, top, right and bottom."""
    top_left, sizes = np.split(np.array(boxes, np.float32).reshape(-1, 4), 2, axis=1)
    return np.hstack([top_left, top_left + sizes])
