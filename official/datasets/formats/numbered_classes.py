"""Joins the numbered classes of labelled images by name, where folders number them differently."""

import dataclasses
import functools

from official.datasets import tables
from official.datasets.formats import class_list
from official.datasets.formats.class_list import ClassList
from official.datasets.formats.class_splits import Names
from official.datasets.formats.image_records import Reading
from official.datasets.listing import Listing
from official.errors import UserError


def joined(listing: Listing, reading: Reading[Names]) -> Reading[Names]:
    """Under one list or none, a number means the same everywhere, and stays the class's name."""
    labels = {name for record in reading.records for name in record.annotation}
    if None in map(tables.whole_number, labels):
        return reading
    used = {path for record in reading.records for path in record.files}
    images = [record.image for record in reading.records if not record.is_missing]
    lists = class_list.Lists(listing.without(used), images, chosen=None)
    if not lists.differ:
        return reading

    records = []
    for record in reading.records:
        if not record.is_missing and (listed := lists.of(record.image)):
            names = tuple(sorted(_name(listed, label) for label in record.annotation))
            record = dataclasses.replace(record, annotation=names)
        records.append(record)
    return dataclasses.replace(reading, records=records).using(lists.files)


@functools.lru_cache
def _name(listed: ClassList, label: str) -> str:
    numbers = listed.values or range(len(listed.names))
    if (number := tables.whole_number(label)) is None or number not in numbers:
        raise UserError(
            f"An image has the class {label}, which {listed.path} lacks.",
            advice="Begin each of its lines with the class's number.",
        )
    return listed.names[numbers.index(number)]
