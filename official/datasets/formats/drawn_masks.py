"""Makes masks of objects that were outlined, in any format that `object_formats` reads."""

import dataclasses
import marshal
from collections.abc import Iterable, Sequence

import numpy as np

from official.datasets import hashing
from official.datasets.formats import class_naming, masks
from official.datasets.formats.objects import Annotations, Thing
from official.errors import UserError


@dataclasses.dataclass(frozen=True, eq=False)
class DrawnMask:
    """A mask that no file holds. All that its objects leave free is of the first class."""

    image: str  # The path of its image.
    objects: Sequence[tuple[str, Thing]] = ()  # With their class names, from the back to the front.

    def __str__(self) -> str:
        return f"The mask of {self.image}"

    def draw(self, height: int, width: int, class_names: Sequence[str]) -> np.ndarray:
        """Returns uint8 [height, width]: each pixel's index in `class_names`, or `IGNORED`."""
        labels = np.zeros([height, width], np.uint8)
        for name, thing in self.objects:
            labels[thing.mask(height, width) > 0] = self._label(name, class_names)
        return labels

    def check_classes(self, class_names: Sequence[str]) -> None:
        for name, _ in self.objects:
            self._label(name, class_names)

    def digest(self) -> int:
        outlines = [(name, thing.segmentation) for name, thing in self.objects]
        return hashing.of_bytes(marshal.dumps(outlines, 2))  # It writes equal values alike.

    def _label(self, name: str, class_names: Sequence[str]) -> int:
        if class_naming.is_background(name):
            return 0
        if name == class_naming.LABELME_IGNORED:
            return masks.IGNORED
        if name not in class_names:
            raise UserError(
                f"{self} has the class {name!r}, which these weights do not know.",
                advice="Train a new run on it, from them with --pretrained.",
            )
        return class_names.index(name)


def of_split(annotations: Annotations) -> list[DrawnMask]:
    names = annotations.categories
    return [
        DrawnMask(
            picture.file_name,
            [(names[t.category], t) for t in picture.things if t.segmentation is not None],
        )
        for picture in annotations.pictures
    ]


def class_names(splits: Iterable[Annotations]) -> list[str]:
    """The background, and then the classes that have objects, by name."""
    names = {name for annotations in splits for name in annotations.categories.values()}
    names -= {*filter(class_naming.is_background, names), class_naming.LABELME_IGNORED}
    return [class_naming.BACKGROUND, *sorted(names)]
