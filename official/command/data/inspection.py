"""Shows what was read from the data: a run's first lines, its contact sheet, and --mode inspect."""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from inspect import getattr_static
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from official import files
from official.command.data.loading import LoadedData
from official.command.job import Job
from official.datasets import folders, statistics
from official.datasets.order import epoch_order
from official.datasets.pipeline import find_fault
from official.datasets.source import Source
from official.datasets.statistics import Statistics
from official.errors import UserError
from official.outputs import console, contact_sheet
from official.run import results
from official.training.drawing import Drawing
from official.training.task import Data, Task

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # Of `inspection.json`.

_TILES = {"train": 18, "eval": 6}
_CLASSES_NAMED = 8
_ROWS_PRINTED = 40
_NO_CLASS = "(ignored)"


def first_lines(loaded: LoadedData) -> str:
    data = loaded.data
    sources = {"train": data.train, "evaluate": data.eval}
    if data.test:
        sources["test at the end"] = data.test
    counts = ", ".join(f"{len(source):,} to {use}" for use, source in sources.items() if source)
    lines = ["; ".join(filter(None, [f"Data: {data.description}", data.how_split, counts]))]
    if data.account:
        lines.append(f"Read as: {data.account.describe_taken()}")
        if names := data.facts.get("class_names"):
            lines.append(f"Classes: {_some(names, _CLASSES_NAMED)}")
        if unused := data.account.describe_unused():
            lines.append(f"Not used: {unused}")
    return "\n".join([*lines, *_lines_on_duplicates(loaded)])


def _lines_on_duplicates(loaded: LoadedData) -> Iterator[str]:
    groups, choice = loaded.data.groups, loaded.choice
    if groups and groups.by_image:
        yield f"Kept together: the images of each {groups.title} in {groups.tables[0].name}"
    left_out = [
        ("Left out of training", choice.not_trained, "evaluated"),
        ("Left out of the evaluation", choice.not_scored, "trained on"),
    ]
    for title, pairs, use in left_out:
        if pairs:
            name, duplicate = pairs[0]
            example = name if name == duplicate else f"{name}, as {duplicate}"
            yield f"{title}: {len(pairs):,} that {_are(len(pairs))} also {use} ({example})"
    if choice.added:
        yield f"Not evaluated: {choice.added:,} that the run did not have when it was split"
    if loaded.data.eval and (caveat := results.caveat(choice.trained_on_eval, False)):
        yield f"Scores: {caveat}"


def _are(count: int) -> str:
    return "is" if count == 1 else "are"


def inspect(job: Job, loaded: LoadedData) -> dict[str, Any]:
    """Reads every example, prints what it finds, and returns that as it is in `inspection.json`."""
    data = loaded.data
    sources = _sources(data)
    class_names = data.facts.get("class_names", [])
    measured = {
        use: statistics.measure(source, f"Reading {use}") for use, source in sources.items()
    }
    alike = _with_same_pixels(measured, sources)
    report = {
        "format_version": FORMAT_VERSION,
        "data": data.description,
        "files": data.account.as_json() if data.account else None,
        "class_names": class_names,
        "splits": {use: _as_json(measured[use], sources[use], class_names) for use in sources},
        "skipped_files": loaded.skipped,
        "in_both_splits": _left_out_duplicates(loaded) + alike,
    }
    _print(report)
    if alike:
        evaluated, trained = alike[0]["eval"], alike[0]["train"]
        log.warning(
            f"{len(alike):,} of the images to evaluate have the pixels of one that is trained on, "
            f"which flatters the scores. One is {evaluated}, the same as {trained}."
        )
    for use, split in measured.items():
        if split.unreadable:
            fault = find_fault(sources[use], split.unreadable[0])
            log.warning(f"{len(split.unreadable):,} of the {use} examples cannot be read. {fault}")

    files.publish_json(job.outputs / "inspection.json", report)
    log.info(f"All of this is in {job.outputs / 'inspection.json'}")
    if save_contact_sheet(job, data):
        log.info(f"Look at the labels in {job.outputs / folders.CONTACT_SHEET}")
    return report


def save_contact_sheet(job: Job, data: Data) -> bool:
    """Returns whether there is one. A task need not draw its examples."""
    if getattr_static(job.task_class, "draw_example") is getattr_static(Task, "draw_example"):
        return False
    drawings = [
        (drawing, f"{use}: {os.path.basename(source.name(index))}")
        for use, source in _sources(data).items()
        for index, drawing in _drawings(job, data, source, _TILES[use])
    ]
    sheet = sheet_of(drawings, data.facts.get("class_names", []))
    with files.publishing(job.outputs) as staged:
        contact_sheet.write(staged / folders.CONTACT_SHEET, sheet)
    return True


def sheet_of(drawings: Sequence[tuple[Drawing, str]], class_names: Sequence[str]) -> Image.Image:
    """Lays out drawings, each with the name of its example, above one legend."""
    tiles = [contact_sheet.Tile(each.picture, each.caption, origin) for each, origin in drawings]
    colours = {label: colour for each, _ in drawings for label, colour in each.legend.items()}
    legend = {f"{label}: {_name(label, class_names)}": colours[label] for label in sorted(colours)}
    return contact_sheet.draw(tiles, legend)


def _drawings(job: Job, data: Data, source: Source, count: int) -> Iterator[tuple[int, Drawing]]:
    """Draws examples from all over the source, each with its own augmentation."""
    for index in sorted(epoch_order(0, 0, len(source))[:count].tolist()):
        try:
            with tf.device("CPU:0"):
                key = tf.constant([job.settings.seed, index], tf.int64)
                example = source.example(tf.constant(index, tf.int64), key)
        except (tf.errors.OpError, UserError):  # Whatever needs this example will name the fault.
            continue
        arrays = {field: np.asarray(value) for field, value in example.items()}
        if drawing := job.task_class.draw_example(arrays, data.facts):
            yield index, drawing


def _sources(data: Data) -> dict[str, Source]:
    return {use: source for use, source in (("train", data.train), ("eval", data.eval)) if source}


def _as_json(split: Statistics, source: Source, class_names: Sequence[str]) -> dict[str, Any]:
    counts = dict.fromkeys(class_names, 0)
    for label, count in sorted(split.counts.items()):
        name = _name(label, class_names)
        counts[name] = counts.get(name, 0) + count
    by_area = sorted(split.shapes, key=math.prod)
    images = None
    if by_area:
        images = {
            "smallest": by_area[0],  # Height, width and channels.
            "commonest": split.shapes.most_common(1)[0][0],
            "largest": by_area[-1],
            "dtype": split.dtype,
            "values": [split.lowest, split.highest],
        }
    return {
        "examples": len(source),
        "images": images,
        "unit": split.unit,
        "per_class": counts,
        "unreadable": [source.name(index) for index in split.unreadable],
    }


def _left_out_duplicates(loaded: LoadedData) -> list[dict[str, str]]:
    account = loaded.data.account
    has_paths = loaded.manifest is not None and loaded.manifest.entries.kind == "files"
    root = account.listing.root if account and account.listing and has_paths else ""
    return [
        {"train": os.path.join(root, train), "eval": os.path.join(root, evaluated)}
        for train, evaluated in loaded.choice.not_trained
    ]


def _with_same_pixels(
    measured: Mapping[str, Statistics], sources: Mapping[str, Source]
) -> list[dict[str, str]]:
    """Finds copies that were saved anew, which their files' hashes do not show."""
    if len(sources) < 2:
        return []
    return [
        {"train": sources["train"].name(first), "eval": sources["eval"].name(second)}
        for first, second in statistics.duplicates(measured["train"], measured["eval"])
    ]


def _print(report: Mapping[str, Any]) -> None:
    splits = report["splits"]
    for use, split in splits.items():
        noun = "example" if split["examples"] == 1 else "examples"
        log.info(f"{use}: {split['examples']:,} {noun}{_describe_images(split['images'])}")

    names = list(dict.fromkeys(name for split in splits.values() for name in split["per_class"]))
    rows = {
        name: {use: f"{split['per_class'].get(name, 0):,}" for use, split in splits.items()}
        for name in names[:_ROWS_PRINTED]
    }
    if rows:
        unit = next(iter(splits.values()))["unit"]
        more = f"\nand {len(names) - len(rows):,} more" if len(names) > len(rows) else ""
        log.info(f"{unit.capitalize()} of each class:\n{console.table(rows)}{more}")

    if "train" in splits:
        absent = [name for name, count in splits["train"]["per_class"].items() if not count]
        if absent:
            log.warning(f"No training example has {_some(absent, _CLASSES_NAMED)}.")


def _describe_images(images: Mapping[str, Any] | None) -> str:
    if images is None:
        return ""
    smallest, commonest, largest = (
        "{1} x {0} x {2}".format(*images[which]) for which in ("smallest", "commonest", "largest")
    )
    sizes = smallest if smallest == largest else f"{smallest} to {largest}, most often {commonest}"
    lowest, highest = images["values"]
    return f" of {sizes}; {images['dtype']} from {lowest:g} to {highest:g}"


def _name(label: int, class_names: Sequence[str]) -> str:
    if not class_names:
        return str(label)
    return class_names[label] if 0 <= label < len(class_names) else _NO_CLASS


def _some(names: Sequence[str], count: int) -> str:
    rest = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(map(str, names[:count])) + rest
