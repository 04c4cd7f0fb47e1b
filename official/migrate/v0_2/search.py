"""The search of 0.2.0, for the three kinds of data."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from official.datasets import split_names
from official.datasets.formats import coco, pages, pictures
from official.datasets.formats.class_list import ClassList
from official.datasets.formats.class_splits import Split
from official.datasets.formats.labelled_images import Choices, LabelledImages
from official.datasets.formats.objects import Annotations, Request
from official.datasets.formats.page_pairs import PagePair, PairedDataset
from official.datasets.formats.pages import Page
from official.datasets.listing import Account, Listing
from official.errors import UserError
from official.migrate.v0_2 import labelled_images, locate, pairs
from official.migrate.v0_3.annotations import account_of
from official.migrate.v0_3.search import SecondSearch


class FirstSearch(SecondSearch):
    """A `searches.Search`. `class_names` are those that the run has stored.

    The flags that say what to read came with 0.3.0, and get that release's search.
    """

    def __init__(self, class_names: Sequence[str]) -> None:
        self._class_names = class_names

    def labelled_images(
        self, data_dir: Path, choices: Choices, skip_bad_files: bool
    ) -> LabelledImages:
        if choices != Choices():
            return super().labelled_images(data_dir, choices, skip_bad_files)
        format_name, splits = labelled_images.recognise(data_dir)
        if format_name in ("tensorflow-datasets", "CIFAR"):
            splits = {use: self._with_stored_names(split) for use, split in splits.items()}
        return LabelledImages(format_name, splits)

    def paired_files(
        self, data_dir: Path, images_dir: str | None, masks_dir: str | None, skip_bad_files: bool
    ) -> PairedDataset:
        if images_dir or masks_dir:
            return super().paired_files(data_dir, images_dir, masks_dir, skip_bad_files)
        splits = {
            use: [each for files in found for each in _pair_pages(*files, skip_bad_files)]
            for use, found in pairs.find(data_dir).items()
        }
        return PairedDataset(data_dir, splits, ClassList())

    def annotations(
        self, listing: Listing, request: Request
    ) -> tuple[dict[str, Annotations], Account]:
        if request.data_format not in ("auto", "coco"):
            return super().annotations(listing, request)
        files = dict(request.named_files)
        if request.searches:
            files = locate.annotation_files(listing.root, files)
        index = locate.ImageIndex(listing.root)
        splits = {}
        for use, path in split_names.needed(files, request.eval_only).items():
            annotations = splits[use] = coco.read(path, request.with_masks)
            for picture in annotations.pictures:
                stand_in = pictures.stand_in_path(str(path), picture.file_name)
                picture.file_name = index.find(picture.file_name, path) or stand_in
            pictures.measure(annotations, request.skip_bad_files)
        return splits, account_of(listing, "COCO", splits)

    def _with_stored_names(self, split: Split) -> Split:
        """0.2.0 also read a list of names that links out of the folder. We pass that over."""
        is_unnamed = all(name == str(label) for label, name in split.names.items())
        if is_unnamed and len(split.names) <= len(self._class_names):
            return dataclasses.replace(split, names=dict(enumerate(self._class_names)))
        return split


def _pair_pages(image: str, mask: str, skip_bad_files: bool) -> list[PagePair]:
    """A pair that cannot be opened is one example."""
    try:
        images, masks = (pages.list_pages(path, "directories") for path in (image, mask))
    except UserError:
        if not skip_bad_files:
            raise
        images, masks = ([Page(path, 0, "directories")] for path in (image, mask))
    if len(images) != len(masks):
        raise UserError(f"{image} has {len(images)} pages, but {mask} has {len(masks)}.")
    return list(map(PagePair, images, masks))
