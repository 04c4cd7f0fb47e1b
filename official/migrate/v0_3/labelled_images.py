"""Takes the first format that fits a folder of labelled images."""

from collections.abc import Iterator
from pathlib import Path

from official.datasets import folders
from official.datasets.formats import (
    class_folders,
    label_columns,
    packed_images,
    record_files,
    record_layouts,
    tiny_imagenet,
)
from official.datasets.formats.class_splits import Split, Splits
from official.datasets.formats.labelled_images import Choices, LabelledImages
from official.datasets.listing import Listing
from official.errors import UserError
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

    shards = record_files.find(listing)
    yield from packed("tfds")
    if record_layouts.shards_named(shards, record_layouts.IMAGENET_SHARD):
        yield from packed("records")
    if not shards:
        yield from packed("cifar")
    for folder in folders.nested(listing.root) if is_wanted("tiny_imagenet") else ():
        yield "Tiny ImageNet", tiny_imagenet.read_splits(folder)
    yield from packed("idx")
    if is_wanted("table") or is_wanted("folders"):
        name, splits = _table_or_folders(listing, choices)
        if is_wanted("table" if name == "a table of labels" else "folders"):
            yield name, splits
    yield from packed("records")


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
    """A second copy of the classes was left out, and a folder called "test" could be a class."""
    layout = class_folders.layout(listing, choices.class_depth)
    if copies := layout.copies:
        in_copies = (p for p in listing.files if any(map(Path(p).is_relative_to, copies)))
        layout = class_folders.layout(listing.without(in_copies), choices.class_depth)
    is_refused = layout.objection and not layout.objection.startswith("in part")
    return {} if is_refused and choices.data_format != "folders" else layout.splits()


def _agree(first: Split, second: Split) -> bool:
    first_labels, second_labels = (
        dict(zip(split.files[0], split.labels.tolist(), strict=True)) for split in (first, second)
    )
    shared = [path for path in first_labels if path in second_labels]
    labels = ([by_path[path] for path in shared] for by_path in (first_labels, second_labels))
    return bool(shared) and label_columns.are_alike(*labels)
