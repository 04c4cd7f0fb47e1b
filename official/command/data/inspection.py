"""--mode inspect: reads every example, and reports what the data holds."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from official import files
from official.command.data import sheets, summary
from official.command.data.loading import LoadedData
from official.command.job import Job
from official.datasets import folders, statistics
from official.datasets.pipeline import find_fault
from official.datasets.source import Source
from official.datasets.statistics import Statistics
from official.outputs import console

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # Of `inspection.json`.

_ROWS_PRINTED = 40


def inspect(job: Job, loaded: LoadedData) -> dict[str, Any]:
    """Reads every example, prints what it finds, and returns that as it is in `inspection.json`."""
    data = loaded.data
    sources = sheets.sources_by_use(data)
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
    if sheets.save(job, data):
        log.info(f"Look at the labels in {job.outputs / folders.CONTACT_SHEET}")
    return report


def _as_json(split: Statistics, source: Source, class_names: Sequence[str]) -> dict[str, Any]:
    counts = dict.fromkeys(class_names, 0)
    for label, count in sorted(split.counts.items()):
        name = sheets.class_name(label, class_names)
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
            log.warning(f"No training example has {summary.some_classes(absent)}.")


def _describe_images(images: Mapping[str, Any] | None) -> str:
    if images is None:
        return ""
    smallest, commonest, largest = (
        "{1} x {0} x {2}".format(*images[which]) for which in ("smallest", "commonest", "largest")
    )
    sizes = smallest if smallest == largest else f"{smallest} to {largest}, most often {commonest}"
    lowest, highest = images["values"]
    return f" of {sizes}; {images['dtype']} from {lowest:g} to {highest:g}"
