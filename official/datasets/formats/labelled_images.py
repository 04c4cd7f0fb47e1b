"""Recognises the format of a folder of labelled images, and opens its splits."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from official.datasets import folders
from official.datasets.formats import (
    cifar,
    class_folders,
    class_splits,
    idx,
    label_columns,
    label_tables,
    record_files,
    record_layouts,
    searches,
    tiny_imagenet,
)
from official.datasets.formats.class_splits import ImageFiles, Split, Splits
from official.datasets.listing import Account, Listing
from official.errors import UserError

__all__ = ["Choices", "Format", "LabelledImages", "open_splits"]

log = logging.getLogger(__name__)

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
    """

    data_format: Format = "auto"
    labels: str | None = None
    eval_labels: str | None = None
    label_column: str | None = None
    class_depth: int | None = None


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
    if (search := searches.chosen()) and choices == Choices():
        return search.labelled_images(data_dir)
    if data_dir.is_file():
        if arrays := idx.read_splits(data_dir):
            return LabelledImages("IDX", class_splits.from_arrays(arrays))
        raise UserError(
            f"{data_dir} is a file.", advice="Give --data_dir the folder that holds the data."
        )
    return _Folder(Listing(data_dir), choices, skip_bad_files).open()


class _Folder:
    """A method for each format. Each returns no splits if the folder does not have that format."""

    def __init__(self, listing: Listing, choices: Choices, skip_bad_files: bool) -> None:
        self._listing = listing
        self._choices = choices
        self._skip_bad_files = skip_bad_files
        self._helpers: list[Path] = []  # Files that were read, and belong to no split.

    def open(self) -> LabelledImages:
        # Images come late, because nearly any tree of them can be read as class folders.
        readers: list[tuple[Format, str, Callable[[], Splits]]] = [
            ("tfds", "tensorflow-datasets", self._tensorflow_datasets),
            ("records", "TFRecords", self._imagenet_records),
            ("cifar", "CIFAR", self._cifar),
            ("tiny_imagenet", "Tiny ImageNet", self._tiny_imagenet),
            ("idx", "IDX", lambda: class_splits.from_arrays(idx.read_splits(self._listing.root))),
            ("table", "a table of labels", self._table),
            ("folders", "class folders", self._class_folders),
            ("records", "TFRecords", self._records),
        ]
        wanted = self._wanted_formats()
        for data_format, name, read in readers:
            if (not wanted or data_format in wanted) and (splits := read()):
                if not wanted:
                    self._warn_of_rivals(data_format, name)
                used = {use: split.files for use, split in splits.items()}
                account = self._listing.account(name, used, self._helpers)
                return LabelledImages(name, splits, account)
        raise self._nothing_found()

    def _wanted_formats(self) -> tuple[Format, ...]:
        choices = self._choices
        if choices.data_format != "auto":
            return (choices.data_format,)
        if choices.labels:
            return ("table",)
        return ("table", "folders") if choices.eval_labels else ()

    def _warn_of_rivals(self, data_format: Format, name: str) -> None:
        if data_format not in ("tfds", "records") and self._shards:
            rival, flag = "TFRecords", "records"
        elif data_format in ("tfds", "records", "cifar", "idx") and self._has_class_folders:
            rival, flag = "class folders", "folders"
        else:
            return
        log.warning(
            f"{self._listing.root} is read as {name}. It also holds {rival}, which "
            f"--data_format {flag} would choose."
        )

    def _nothing_found(self) -> UserError:
        root = self._listing.root
        if self._choices.data_format != "auto":
            return UserError(f"{root} does not have --data_format {self._choices.data_format}.")
        if self._folders.splits:
            return UserError(
                f"No table in {root} labels its images, and its folders are "
                f"{self._folders.objection}.",
                advice="Name a table with --labels, or give --data_format folders if they are "
                "classes.",
            )
        return UserError(
            f"{root} holds no labelled images.",
            advice="Put them in a folder for each class, such as train/cat/1.jpg, or give a "
            "table with --labels, or CIFAR, TFRecord or IDX files. Unpack archives.",
        )

    def _first_nested(self, read: Callable[[Path], Splits], *helpers: str) -> Splits:
        """`helpers` are patterns for the files beside the splits that `read` uses."""
        for folder in folders.nested(self._listing.root):
            if splits := read(folder):
                self._helpers = [path for pattern in helpers for path in folder.glob(pattern)]
                return splits
        return {}

    def _tensorflow_datasets(self) -> Splits:
        def read(folder: Path) -> Splits:
            return record_layouts.read_tensorflow_datasets(folder, self._skip_bad_files)

        return self._first_nested(read, "dataset_info.json", "features.json", "*.labels.txt")

    def _cifar(self) -> Splits:
        def read(folder: Path) -> Splits:
            return class_splits.from_arrays(*cifar.read_splits(folder))

        if self._shards:  # A file of records may be called "train", as CIFAR-100's is.
            return {}
        return self._first_nested(read, *cifar.NAMES_FILES)

    def _tiny_imagenet(self) -> Splits:
        return self._first_nested(tiny_imagenet.read_splits, "words.txt", "*/val_annotations.txt")

    @functools.cached_property
    def _shards(self) -> list[Path]:
        return record_files.find(self._listing)

    def _imagenet_records(self) -> Splits:
        has_any = record_layouts.shards_named(self._shards, record_layouts.IMAGENET_SHARD)
        return self._records() if has_any else {}

    def _records(self) -> Splits:
        if not self._shards:
            return {}
        label = self._choices.label_column
        return record_files.read_splits(self._listing, self._shards, label, self._skip_bad_files)

    @functools.cached_property
    def _folders(self) -> class_folders.ClassFolders:
        return class_folders.find(self._listing, self._choices.class_depth)

    @property
    def _has_class_folders(self) -> bool:
        has_two_classes = any(len(split.names) > 1 for split in self._folders.splits.values())
        return has_two_classes and not self._folders.objection

    @functools.cached_property
    def _tables(self) -> Splits:
        choices = self._choices
        flags = {
            "train": ("--labels", choices.labels),
            "eval": ("--eval_labels", choices.eval_labels),
        }
        named = {use: folders.existing(path, flag) for use, (flag, path) in flags.items() if path}
        if choices.data_format == "folders" and not named:
            return {}
        is_asked_for = choices.data_format == "table" or bool(choices.label_column)
        has_a_rival = self._has_class_folders and not (is_asked_for or choices.labels)
        try:
            return label_tables.read_splits(
                self._listing,
                named,
                label_column=choices.label_column,
                only_if_plain=has_a_rival,
                skip_bad_files=self._skip_bad_files,
            )
        except UserError as error:
            if has_a_rival and not named:
                other_way = "Or read the folders, with --data_format folders."
                error.advice = f"{error.advice} {other_way}".strip()
            raise

    def _table(self) -> Splits:
        """Class folders that say the same as a table are preferred, since they may hold more."""
        choices = self._choices
        tables = self._tables
        is_asked_for = choices.data_format == "table" or choices.labels or choices.label_column
        if is_asked_for or not (tables and self._has_class_folders):
            return tables
        by_folder = self._folders.splits
        if "train" not in tables or "train" not in by_folder:
            return {}
        if not _agree(tables["train"], by_folder["train"]):
            raise UserError(
                f"{tables['train'].files[1][0]} and the folders in {self._listing.root} give "
                "different classes.",
                advice="Choose with --data_format table or --data_format folders.",
            )
        return tables if "eval" in tables and "eval" not in by_folder else {}

    def _class_folders(self) -> Splits:
        found = self._folders
        if not found.splits or (found.objection and self._choices.data_format != "folders"):
            return {}
        splits = dict(found.splits)
        if "eval" in self._tables and (self._choices.eval_labels or "eval" not in splits):
            splits["eval"] = self._tables["eval"]
        elif found.unlabelled:
            log.warning(
                f"{found.unlabelled} has no class folders, so its images have no labels and are "
                "not used. Sort them into folders, or name a table of their labels with "
                "--eval_labels."
            )
        for warning in dict.fromkeys(found.warnings):
            log.warning(warning)
        return splits


def _agree(first: Split, second: Split) -> bool:
    """Whether two splits of image files sort those that they share into the same classes."""
    first_labels, second_labels = (
        dict(zip(split.files[0], split.labels.tolist(), strict=True)) for split in (first, second)
    )
    shared = [path for path in first_labels if path in second_labels]
    labels = ([by_path[path] for path in shared] for by_path in (first_labels, second_labels))
    return bool(shared) and label_columns.are_alike(*labels)
