"""Turns the records of any format of objects into the checked annotations of each split."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from official.datasets.formats import assembly, categories, pictures
from official.datasets.formats.assembly import Assembled
from official.datasets.formats.image_records import Record
from official.datasets.formats.objects import Annotations, Objects, Picture


def annotations(found: Assembled[Objects], skip_bad_files: bool) -> dict[str, Annotations]:
    """Returns those of "train", "eval" or both, with their images measured."""
    splits = {}
    for use, records in found.splits.items():
        splits[use] = joined(records, is_test=use == "eval" and found.eval_is_test)
        pictures.measure(splits[use], skip_bad_files)
    categories.check_spelling(list(splits.values()))
    return splits


def joined(records: Sequence[Record[Objects]], is_test: bool) -> Annotations:
    """Joins the records' classes by name. A class keeps its id, unless an earlier one has that."""
    files = assembly.files_of(records)
    origin = _origin(files or [record.image for record in records])
    numbering = _Numbering(records)
    annotated = []
    for record in records:
        picture, new_ids = record.annotation.picture, numbering.new_ids(record.annotation)
        things = [
            dataclasses.replace(thing, category=new_ids[thing.category])
            if new_ids[thing.category] != thing.category
            else thing
            for thing in picture.things
        ]
        path = (
            pictures.stand_in_path(record.files[0], record.image)
            if record.is_missing
            else record.image
        )
        annotated.append(Picture(path, picture.size, things, picture.counts_from_one))
    return Annotations(origin, annotated, numbering.names, files, is_test=is_test)


class _Numbering:
    """One id for each class of some records, whose class lists may differ."""

    def __init__(self, records: Sequence[Record[Objects]]) -> None:
        # Records that were read with one class list share that object.
        used: dict[int, tuple[Mapping[int, str], set[int]]] = {}
        for picture, names in (record.annotation for record in records):
            _, ids = used.setdefault(id(names), (names, set()))
            ids.update(thing.category for thing in picture.things)

        lists = {
            key: {own_id: names.get(own_id, str(own_id)) for own_id in sorted(ids)}
            for key, (names, ids) in used.items()
        }
        self.names: dict[int, str] = {}
        self._shared_names = categories.shared_names(lists.values())
        self._id_by_class: dict[tuple[str, int | None], int] = {}
        self._new_ids = {key: self._add(names) for key, names in lists.items()}
        self.names = dict(sorted(self.names.items()))

    def new_ids(self, objects: Objects) -> Mapping[int, int]:
        return self._new_ids[id(objects.names)]

    def _add(self, names: Mapping[int, str]) -> dict[int, int]:
        """Two classes of one list stay apart, although they may have one name."""
        new_ids = {}
        for own_id, name in names.items():
            key = name, own_id if name in self._shared_names else None
            if key not in self._id_by_class:
                free_id = max(self.names) + 1 if own_id in self.names else own_id
                self._id_by_class[key] = free_id
                self.names[free_id] = name
            new_ids[own_id] = self._id_by_class[key]
        return new_ids


def _origin(files: Sequence[str]) -> str:
    if len(files) == 1:
        return files[0]
    return os.path.commonpath(set(map(os.path.dirname, files))) or "."
