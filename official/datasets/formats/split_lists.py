"""Splits a data set of any format by the lists and tables in its folder.

train.txt, val.txt      Each names the images of a split. So may train.csv and val.csv.
metadata.csv            A column such as "split" gives the split of each image.
"""

import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from official.datasets import folder_flags, folders, split_names, tables
from official.datasets.formats import label_columns, name_lists
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.image_records import A, Reading, Record
from official.datasets.formats.name_lists import TRAIN_AND_VAL
from official.datasets.listing import Listing
from official.errors import UserError

# A list may name an image by its mask or by its file of annotations.
_PARTNER_SUFFIXES = (*folders.IMAGE_SUFFIXES, ".npy", ".txt", ".xml", ".json")


class _List(NamedTuple):
    """What one file says of one split."""

    path: str
    split: str
    images: set[str]
    unknown_names: list[str]  # Those that no record has.

    @property
    def scope(self) -> str:
        """How the paths begin that it holds for: with the folder around it and its images."""
        return os.path.join(os.path.commonpath(map(os.path.dirname, [self.path, *self.images])), "")


@dataclasses.dataclass(frozen=True)
class SplitLists:
    """The lists of a data folder."""

    lists: Sequence[_List] = ()
    passed_over: Sequence[str] = ()  # Lists of test images that have no annotations.
    in_doubt: Sequence[str] = ()  # Lists that may be splits, under names that do not say which.

    @property
    def files(self) -> list[str]:
        return [each.path for each in self.lists]

    def apply(self, records: Sequence[Record[A]], skip_bad_files: bool) -> Iterator[Record[A]]:
        """Yields each record once for every split that lists it, or else as it is.

        An image that no list has is left out, if a list for training holds for its folder.
        """
        lists_by_split = self._by_split()
        if not skip_bad_files:
            for lists in split_names.by_use(lists_by_split).values():
                _check_all_known(lists)
        lists_of_image: dict[str, dict[str, _List]] = collections.defaultdict(dict)  # By split.
        for lists in lists_by_split.values():
            _check_no_conflicts(lists)
            for each in lists:
                for image in each.images:
                    lists_of_image[image][each.split] = each
        for_training = lists_by_split.get("train", [])
        scopes = tuple(each.scope for each in for_training)
        listed = {image for each in self.lists for image in each.images}

        for record in records:
            is_evaluated = record.split in split_names.EVAL_NAMES
            for each in lists_of_image.get(record.image, {}).values():
                if is_evaluated and each.split == "train":
                    raise UserError(
                        f"{each.path} lists {record.image} for training, but it is in the "
                        f"{record.split} split.",
                        advice="Mend the list, or set it aside with --ignore_files.",
                    )
                yield dataclasses.replace(record, split=each.split)
            if record.image in listed:
                continue
            if is_evaluated or not for_training:
                yield record
            elif not (record.is_missing or record.image.startswith(scopes)):
                yield dataclasses.replace(record, split="train")

    def _by_split(self) -> dict[str | None, list[_List]]:
        """VOC's trainval.txt stands in for a missing train.txt, without the images of val.txt."""
        by_split: dict[str | None, list[_List]] = collections.defaultdict(list)
        for each in self.lists:
            by_split[each.split].append(each)
        of_both = by_split.pop(TRAIN_AND_VAL, [])
        if of_both and "train" not in by_split:
            for_evaluation = split_names.by_use(by_split).get("eval", [])
            evaluated = {image for each in for_evaluation for image in each.images}
            by_split["train"] = [
                each._replace(split="train", images=each.images - evaluated) for each in of_both
            ]
        return by_split


NONE = SplitLists()


def find(listing: Listing, reading: Reading[Any]) -> SplitLists:
    """Reads the lists and tables that the format has not used itself."""
    paths = _candidates(listing, reading)
    in_lists_folder = listing.below(reading.lists_folder) if reading.lists_folder else []
    if not (paths or in_lists_folder):
        return NONE
    annotated = dict.fromkeys(record.image for record in reading.records if not record.is_missing)
    index = ImageIndex(listing, [*annotated, *_of_other_splits(listing, annotated)])

    lists, passed_over = [], []
    for path in paths:
        for split, names in _names_by_split(path, index).items():
            names = [_without_partner_suffix(name, index) for name in names]
            found = index.unclaimed().find(names, path)
            found = [image if image in annotated else None for image in found]
            if any(found):
                unknown = [name for name, image in zip(names, found, strict=True) if not image]
                lists.append(_List(path, split, set(filter(None, found)), unknown))
        if name_lists.split_listed_by(path) == "test" and _has_only_names(path):
            passed_over.append(path)
    if lists:
        return SplitLists(lists, passed_over)
    in_doubt = [path for path in in_lists_folder if _names_a_part(path, index, annotated)]
    return SplitLists(lists, passed_over, in_doubt)


def check_column(listing: Listing, files_read: Iterable[str]) -> None:
    """Refuses a --split_column that none of the tables among these files has."""
    title = folder_flags.current().split_column
    if not title or title == folder_flags.NO_COLUMN:
        return
    paths = (Path(path) for path in files_read if path.lower().endswith(tables.SUFFIXES))
    if not any(tables.column_key(title) in tables.possible_titles(path) for path in paths):
        raise UserError(
            f"No table in {listing.root} has splits of its images in a column {title!r}.",
            advice="Check --split_column, or give --split_column none.",
        )


def _names_a_part(path: str, index: ImageIndex, annotated: Iterable[str]) -> bool:
    """A list of all the images of its export, such as CVAT's default.txt, divides nothing."""
    if not path.lower().endswith(name_lists.SUFFIXES):
        return False
    export = path[: path.lower().rindex("imagesets/")]
    num_images = sum(image.startswith(export) for image in annotated)
    return len(name_lists.read(path, index.has)) < num_images


def _of_other_splits(listing: Listing, annotated: Iterable[str]) -> list[str]:
    """The "1.jpg" of test.txt may be one in test/, which has no labels, and not that in train/."""
    split_of = functools.cache(listing.split_of)
    splits = {None, *(split_of(os.path.dirname(image)) for image in annotated)}
    images = listing.with_suffix(*folders.IMAGE_SUFFIXES)
    return [image for image in images if split_of(os.path.dirname(image)) not in splits]


def _candidates(listing: Listing, reading: Reading[Any]) -> list[str]:
    texts = list(filter(name_lists.split_listed_by, listing.with_suffix(*name_lists.SUFFIXES)))
    paths = [*texts, *listing.with_suffix(*tables.SUFFIXES)]
    if not paths:
        return []
    taken = {*reading.other_files, *(path for each in reading.records for path in each.files)}

    def is_for_another_task(path: str) -> bool:
        folder = os.path.dirname(path).lower()
        return "imagesets/" in folder and not folder.endswith(reading.lists_folder.lower())

    return [path for path in paths if path not in taken and not is_for_another_task(path)]


def _names_by_split(path: str, index: ImageIndex) -> dict[str, list[str]]:
    split = name_lists.split_listed_by(path)
    if path.lower().endswith(name_lists.SUFFIXES):
        assert split is not None
        return {split: [line.name for line in name_lists.read(path, index.has)]}

    table = None
    with contextlib.suppress(UserError):  # It is then left to `accounting`.
        table = label_columns.read(Path(path), index.has)
    if table is None:
        return {}
    split_of = table.split_reader()
    by_split = collections.defaultdict(list)
    for row in table.body:
        name = row.cells[table.image_column]
        if name and (of_row := split_of(row) or split):
            by_split[of_row].append(name)
    return by_split


def _has_only_names(path: str) -> bool:
    if path.lower().endswith(name_lists.SUFFIXES):
        return not any(line.rest for line in name_lists.read(path, lambda name: False))
    with contextlib.suppress(UserError):
        return all(len(row.cells) == 1 for row in tables.read(Path(path)))
    return False


def _without_partner_suffix(name: str, index: ImageIndex) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in _PARTNER_SUFFIXES and not index.has(name) else name


def _check_all_known(lists: Sequence[_List]) -> None:
    for each in lists:
        if each.unknown_names:
            raise UserError(
                f"{each.path} names {each.unknown_names[0]}, which is missing or has no annotation "
                f"({len(each.unknown_names):,} such in all).",
                advice="Add it, drop the line, or give --skip_bad_files.",
            )


def _check_no_conflicts(lists: Sequence[_List]) -> None:
    """Lists of one split add up, as of two exports, unless they overlap, as of two folds."""
    owners: dict[str, _List] = {}
    for each in lists:
        overlapping = {owners[image].path: owners[image] for image in each.images & owners.keys()}
        owners |= dict.fromkeys(each.images, each)
        for _, owner in sorted(overlapping.items()):
            if owner.images != each.images:
                raise UserError(
                    f"{owner.path} and {each.path} give different {each.split} splits.",
                    advice="Set one aside with --ignore_files.",
                )
