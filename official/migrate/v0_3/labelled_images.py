"""Takes the first format that fits a folder of labelled images."""

from collections.abc import Iterator
from pathlib import Path

from official.datasets import folders
from official.datasets.formats import (
    class_folders,
    label_columns,
    packed_images,
    record_files,
    record_index,
    record_layouts,
    tiny_imagenet,
)
from official.datasets.formats.class_splits import Split, Splits
from official.datasets.formats.labelled_images import Choices, LabelledImages
from official.datasets.listing import Listing
from official.errors import UserError
from official.migrate.v0_2 import tfds
from official.migrate.v0_3 import label_tables


def find(listing: Listing, choices: Choices, skip_bad_files: bool) -> LabelledImages:
    for name, splits in _readings(listing, choices, skip_bad_files):
        if splits:
            used = {use: split.files for use, split in splits.items()}
            return LabelledImages(name, splits, listing.account(name, used))
    raise UserError(f"{listing.root} holds no labelled images.", advice="Check --data_dir.")


def _readings(
    listing: Listing, choices: Choices, skip_bad_files: bool
) -> Iterator[tuple[str, Splits]]:
    def is_wanted(data_format: str) -> bool:
        if choices.data_format != "auto":
            return data_format == choices.data_format
        if choices.labels:
            return data_format == "table"
        return data_format in ("table", "folders") or not choices.eval_labels

    def packed(data_format: str) -> Iterator[tuple[str, Splits]]:
        if is_wanted(data_format):
            found = packed_images.find(listing, data_format, choices.label_column, skip_bad_files)
            yield from [(found.name, found.open())] if found else []

    def records() -> Iterator[tuple[str, Splits]]:
        if is_wanted("records"):
            yield "TFRecords", _records(listing, choices.label_column, skip_bad_files)

    shards = record_files.find(listing)
    for folder in folders.nested(listing.root) if is_wanted("tfds") else ():
        yield "tensorflow-datasets", tfds.read_splits(folder, skip_bad_files)
    if record_layouts.shards_named(shards, record_layouts.IMAGENET_SHARD):
        yield from records()
    if not shards:
        yield from packed("cifar")
    for folder in folders.nested(listing.root) if is_wanted("tiny_imagenet") else ():
        yield "Tiny ImageNet", tiny_imagenet.read_splits(folder)
    yield from packed("idx")
    if is_wanted("table") or is_wanted("folders"):
        name, splits = _table_or_folders(listing, choices)
        if is_wanted("table" if name == "a table of labels" else "folders"):
            yield name, splits
    yield from records()


def _table_or_folders(listing: Listing, choices: Choices) -> tuple[str, Splits]:
    by_folder = _class_folders(listing, choices)
    has_classes = any(len(split.names) > 1 for split in by_folder.values())
    named = choices.named_tables()
    wants_table = bool(choices.data_format == "table" or choices.labels or choices.label_column)
    tables: Splits = {}
    if choices.data_format != "folders" or named:
        only_if_plain = has_classes and not wants_table
        tables = label_tables.read_splits(listing, named, choices.label_column, only_if_plain)

    if choices.data_format != "folders" and tables:
        if wants_table or not has_classes:
            return "a table of labels", tables
        if "train" in tables and "train" in by_folder:
            if not _agree(tables["train"], by_folder["train"]):
                raise UserError(
                    f"A table and the folders in {listing.root} give different classes."
                )
            if "eval" in tables and "eval" not in by_folder:
                return "a table of labels", tables
    if by_folder and "eval" in tables and (choices.eval_labels or "eval" not in by_folder):
        by_folder["eval"] = tables["eval"]
    return "class folders", by_folder


def _class_folders(listing: Listing, choices: Choices) -> Splits:
    """A split's second folder and a copy of the classes were left out. "test" could be a class."""
    layout = class_folders.layout(listing, choices.class_depth)
    if later := [folder for of_split in layout.split_folders for folder in of_split[1:]]:
        listing = _without(listing, later)
        layout = class_folders.layout(listing, choices.class_depth)
    if layout.copies:
        layout = class_folders.layout(_without(listing, layout.copies), choices.class_depth)
    is_refused = layout.rejection_reason and not layout.rejection_reason.startswith("in part")
    return {} if is_refused and choices.data_format != "folders" else layout.splits()


def _without(listing: Listing, left_out: list[Path]) -> Listing:
    return listing.without(p for p in listing.files if any(map(Path(p).is_relative_to, left_out)))


def _records(listing: Listing, label_column: str | None, skip_bad_files: bool) -> Splits:
    """Any split whose first record had no label was left out."""
    if not (shards := record_files.find(listing)):
        return {}
    by_split = record_files.by_split(listing, shards)
    keys = record_files.choose_keys(by_split, label_column)
    labelled = [
        shard
        for of_split in by_split.values()
        if keys.label in record_index.first_features(of_split[0])
        for shard in of_split
    ]
    return record_files.read_splits(listing, labelled, label_column, skip_bad_files)


def _agree(first: Split, second: Split) -> bool:
    first_labels, second_labels = (
        dict(zip(split.files[0], split.labels.tolist(), strict=True)) for split in (first, second)
    )
    shared = [path for path in first_labels if path in second_labels]
    labels = ([by_path[path] for path in shared] for by_path in (first_labels, second_labels))
    return bool(shared) and label_columns.are_alike(*labels)
