"""Recognises the format of a folder of labelled images, and opens its splits."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from official import files
from official.datasets import folders, split_names
from official.datasets.formats import (
    assembly,
    class_folders,
    class_splits,
    idx,
    label_columns,
    label_tables,
    name_lists,
    numbered_classes,
    packed_images,
    searches,
    split_lists,
    tiny_imagenet,
)
from official.datasets.formats.class_splits import ImageFiles, Names, Splits
from official.datasets.formats.image_records import Reading, Record
from official.datasets.formats.label_cells import Separator
from official.datasets.listing import Account, Listing
from official.errors import UserError

__all__ = ["Choices", "Format", "LabelledImages", "open_splits"]

# The values of --data_format.
Format = Literal["auto", "folders", "table", "records", "tfds", "cifar", "tiny_imagenet", "idx"]


@dataclasses.dataclass(frozen=True)
class Choices:
    """What the user has said about a folder that could be read in several ways.

    Args:
        data_format: The format to read.
        labels: The table of the training images' labels, or of all labels.
        eval_labels: That of the images to evaluate on.
        label_column: The column of a table, or the feature of records, that has the labels.
        class_depth: How many levels of folders make a class's name.
        label_separator: What stands between two names in a cell. With any but "none", a split's
            images may have several classes each.
    """

    data_format: Format = "auto"
    labels: str | None = None
    eval_labels: str | None = None
    label_column: str | None = None
    class_depth: int | None = None
    label_separator: Separator = "none"

    def named_tables(self) -> dict[str, Path]:
        flags = {"train": ("--labels", self.labels), "eval": ("--eval_labels", self.eval_labels)}
        return {use: folders.existing(path, flag) for use, (flag, path) in flags.items() if path}

    @property
    def asks_for_table(self) -> bool:
        if self.data_format != "auto":
            return self.data_format == "table"
        return bool(self.labels or self.label_column)


class LabelledImages(NamedTuple):
    """A data set for image classification."""

    format_name: str  # For messages, such as "CIFAR" or "class folders".
    splits: Splits  # "train", "eval" or both.
    account: Account | None = None

    def image_files(self) -> list[ImageFiles]:
        return [s.source for s in self.splits.values() if isinstance(s.source, ImageFiles)]


def open_splits(
    data_dir: Path, choices: Choices | None = None, skip_bad_files: bool = False
) -> LabelledImages:
    """Opens class folders, a table of labels, TFRecords, CIFAR, Tiny ImageNet or IDX files.

    Args:
        data_dir: The data set's folder, or one that holds only that folder. It may also be an
            `.npz` archive like Keras's `mnist.npz`.
        choices: By default, all is recognised.
        skip_bad_files: Raises no error for a damaged record, or for a missing image of a table.

    Raises:
        UserError: No format fits, two contradict each other, or files are damaged.
    """
    choices = choices or Choices()
    if files.is_file(data_dir):
        if arrays := idx.read_splits(data_dir):
            return LabelledImages("IDX", class_splits.from_arrays(arrays))
        raise UserError(
            f"{data_dir} is a file.", advice="Give --data_dir the folder that holds the data."
        )
    if search := searches.chosen():
        return search.labelled_images(data_dir, choices, skip_bad_files)

    listing = Listing(data_dir)
    in_folders = class_folders.layout(listing, choices.class_depth)
    packed = _find_packed(listing, choices, in_folders, skip_bad_files)
    if packed and (splits := packed.open()):
        split_lists.check_column(listing, files_read=[])
        used = {use: split.files for use, split in splits.items()}
        account = listing.account(packed.name, used, packed.other_files)
        return LabelledImages(packed.name, splits, account)

    reading = numbered_classes.joined(listing, _read_image_files(listing, choices, in_folders))
    found = assembly.assemble(
        listing, reading, how_to_use=label_tables.HOW_TO_USE, skip_bad_files=skip_bad_files
    )
    if reading.format == class_folders.FORMAT:
        in_folders.check(has_evaluation="eval" in found.splits)
    # Folders are numbered as torchvision and Keras do it, and a table's class 2 comes before 10.
    order = folders.natural_order if reading.format == label_tables.FORMAT else str
    splits = class_splits.from_records(listing.root, found, order)
    return LabelledImages(reading.format, splits, found.account)


def _find_packed(
    listing: Listing, choices: Choices, in_folders: class_folders.Layout, skip_bad_files: bool
) -> packed_images.Packed | None:
    if choices.labels or choices.eval_labels:
        return None
    packed = packed_images.find(listing, choices.data_format, choices.label_column, skip_bad_files)
    if packed is None or choices.data_format != "auto":
        return packed
    if in_folders.are_classes:
        other_name, data_format = class_folders.FORMAT, "folders"
    elif label_tables.read(listing, {}, None, "none", only_if_plain=True).records:
        other_name, data_format = label_tables.FORMAT, "table"
    else:
        return packed
    raise UserError(
        f"{listing.root} holds both {packed.name} and {other_name}.",
        advice=f"Choose with --data_format {packed.data_format} or --data_format {data_format}.",
    )


def _read_image_files(
    listing: Listing, choices: Choices, in_folders: class_folders.Layout
) -> Reading[Names]:
    data_format, named = choices.data_format, choices.named_tables()
    may_be_tiny = data_format == "tiny_imagenet" or (data_format == "auto" and not named)
    if may_be_tiny and (reading := tiny_imagenet.read(listing)):
        return reading
    if data_format not in ("auto", "folders", "table"):
        raise _nothing_found(listing, choices, in_folders)

    if data_format == "folders":
        by_folder = in_folders.read()
        unnamed = [
            path for path in label_tables.candidates(listing) if Path(path) not in named.values()
        ]
        by_table = _read_tables(listing.without(unnamed), choices, only_if_plain=False)
        reading = dataclasses.replace(
            _joined(listing, by_folder, by_table, named), passed_over=unnamed
        )
    elif in_folders.are_classes and not choices.asks_for_table:
        by_table = _read_tables(listing, choices, only_if_plain=True)
        reading = _joined(listing, in_folders.read(), by_table, named)
    else:
        reading = _read_tables(listing, choices, only_if_plain=False)
        if not (reading.records or in_folders.rejection_reason or data_format == "table"):
            reading = in_folders.read()  # They are one class, which can be evaluated.
    if not reading.records:
        raise _nothing_found(listing, choices, in_folders)
    return reading


def _read_tables(listing: Listing, choices: Choices, only_if_plain: bool) -> Reading[Names]:
    named = choices.named_tables()
    try:
        return label_tables.read(
            listing, named, choices.label_column, choices.label_separator, only_if_plain
        )
    except UserError as error:
        if only_if_plain and not named:
            error.advice = (
                f"{error.advice} Or read the folders, with --data_format folders.".strip()
            )
        raise


def _joined(
    listing: Listing, by_folder: Reading[Names], by_table: Reading[Names], named: Mapping[str, Path]
) -> Reading[Names]:
    """Adds to class folders what tables say, such as the labels of a val/ that is not sorted."""
    if not by_table.records:
        return by_folder
    in_folder = {record.image: record for record in by_folder.records}
    shared = [record for record in by_table.records if record.image in in_folder]
    table_names = [record.annotation for record in shared]
    folder_names = [in_folder[record.image].annotation for record in shared]
    splits = [_split_of(listing, record, in_folder) for record in by_table.records]
    adds_evaluation = any(split in split_names.EVAL_NAMES for split in splits)
    if not (label_columns.are_alike(table_names, folder_names) and (shared or adds_evaluation)):
        tables = sorted(assembly.files_of(shared or by_table.records))
        raise UserError(
            f"The folders in {listing.root} give other classes than {' and '.join(tables[:2])}.",
            advice="Choose with --data_format table or --data_format folders.",
        )

    # A table may number the classes that the folders name.
    renamed = dict(zip(table_names, folder_names, strict=True))
    records = []
    for record, split in zip(by_table.records, splits, strict=True):
        in_folder.pop(record.image, None)
        names = renamed.get(record.annotation, record.annotation)
        records.append(dataclasses.replace(record, annotation=names, split=split))
    is_replaced: set[str | None] = set(split_names.EVAL_NAMES if "eval" in named else ())
    if "train" in map(name_lists.split_listed_by, assembly.files_of(by_table.records)):
        is_replaced |= {"train", None}  # What a list for training leaves out is not used.
    records += [record for record in in_folder.values() if record.split not in is_replaced]
    if any(record.split for record in records):
        records = [dataclasses.replace(r, split=r.split or "train") for r in records]
    return dataclasses.replace(by_folder, records=records, passed_over=by_table.passed_over)


def _split_of(
    listing: Listing, of_table: Record[Names], in_folder: Mapping[str, Record[Names]]
) -> str | None:
    if of_table.image in in_folder:
        return of_table.split or in_folder[of_table.image].split
    return of_table.split or listing.split_of(os.path.dirname(of_table.image))


def _nothing_found(
    listing: Listing, choices: Choices, in_folders: class_folders.Layout
) -> UserError:
    root = listing.root
    if choices.data_format != "auto":
        return UserError(f"{root} does not have --data_format {choices.data_format}.")
    if in_folders.rejection_reason:
        return UserError(
            f"No table in {root} labels its images, and its folders are "
            f"{in_folders.rejection_reason}.",
            advice="Name a table with --labels, set folders aside with --ignore_files, or give "
            "--data_format folders if they are classes.",
        )
    return UserError(
        f"{root} holds no labelled images.",
        advice="Put them in a folder for each class, such as train/cat/1.jpg, or give a table "
        "with --labels, or CIFAR, TFRecord or IDX files. Unpack archives.",
    )
