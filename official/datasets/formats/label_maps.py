"""Joins the class lists of masks by name. A folder may number or colour them in its own way."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from official.datasets.formats import class_naming, masks
from official.datasets.formats.class_list import ClassList
from official.datasets.formats.mask_classes import Classes
from official.datasets.formats.masks import Coding, Mask
from official.errors import UserError


class Decoder(NamedTuple):
    """From the values of some masks to a model's labels."""

    coding: Coding
    labels: bytes | None = None  # The model's label for each of the coding's, if they differ.

    def decode(self, mask: Mask, name: object) -> np.ndarray:
        own_labels = self.coding.decode(mask, name)
        return (
            own_labels if self.labels is None else np.frombuffer(self.labels, np.uint8)[own_labels]
        )


def decoder_for(listed: ClassList | None, classes: Classes) -> Decoder:
    """For masks that `listed` describes, and a model that has these classes."""
    coding, class_names = classes
    values = _values_of(listed, classes) if listed else None
    if listed is None or values is None:
        return Decoder(coding)

    label_by_name = {name: label for label, name in enumerate(class_names)}
    label_by_value = {}
    for value, name in zip(values, _names(listed), strict=True):
        label = label_by_name.get(name, label_by_name.get(f"{name} ({masks.show(value)})"))
        if value == coding.ignored:
            continue
        if label is None and class_naming.is_void(name):
            label = masks.IGNORED
        if label is None and value in coding.values:
            raise UserError(
                f"{listed.path} has the class {name!r}, which these weights do not know.",
                advice="If it is one of theirs under another name, give it that name.",
            )
        if label is not None:  # Any other value is an error only in a mask that has it.
            label_by_value[value] = label

    of_model = {
        value: label for label, value in enumerate(coding.values) if value != coding.ignored
    }
    if label_by_value == of_model or not label_by_value:
        return Decoder(coding)
    labels = bytes(label_by_value.values()).ljust(masks.IGNORED + 1, bytes([masks.IGNORED]))
    return Decoder(dataclasses.replace(coding, values=list(label_by_value)), labels)


def with_classes_of(lists: Iterable[ClassList], classes: Classes) -> Classes:
    """Adds the classes that only other lists have, each with a value that is still free."""
    values, names = list(classes.coding.values), list(classes.names)
    if _are_unnamed(classes):
        return classes
    for listed in lists:
        colours = _colours(listed) if masks.is_colour(values[0]) else []
        for position, name in enumerate(_names(listed)):
            if name not in names and not class_naming.is_void(name):
                is_free = len(colours) == len(_names(listed)) and colours[position] not in values
                values.append(colours[position] if is_free else max(values) + 1)
                names.append(name)
    return Classes(dataclasses.replace(classes.coding, values=values), names)


def _values_of(listed: ClassList, classes: Classes) -> Sequence[int] | None:
    """The mask value of each listed name, or None if the list adds nothing to the coding."""
    names, known = _names(listed), classes.coding.values
    if not (names and classes.names) or _are_unnamed(classes):
        return None
    by_colour = masks.is_colour(known[0])
    if len(names) == len(listed.names):
        colours = _colours(listed)
        were_saved_in_grey = by_colour and masks.are_grey(known) and not masks.are_grey(colours)
        if by_colour and colours and not were_saved_in_grey:
            return colours
        if listed.values and listed.values != list(range(len(names))):
            return [int(masks.pack_grey(v)) for v in listed.values] if by_colour else listed.values

    # Only the order of the names is left to go by.
    in_order = [name for name in names if not (listed.colours and class_naming.is_void(name))]
    if _are_same(names, classes.names) or _are_same(in_order, classes.names):
        return None
    ascending = sorted(known)
    if ascending == list(range(ascending[0], ascending[0] + len(known))):
        return range(ascending[0], ascending[0] + len(names))
    if len(names) == len(known) == 2 or (
        len(names) == len(known) and not (by_colour or listed.colours)
    ):
        return ascending  # Shades, from dark to light.
    raise UserError(
        f"{listed.path} has other classes or another order than {', '.join(classes.names[:3])}, "
        "..., and does not say which value each has in the masks.",
        advice="Put each one's value or colour beside its name.",
    )


def _names(listed: ClassList) -> list[str]:
    return listed.names_of_object() or listed.names


def _colours(listed: ClassList) -> list[int]:
    return masks.pack_rgb(np.array(listed.colours, int).reshape(-1, 3)).tolist()


def _are_unnamed(classes: Classes) -> bool:
    """Whether the classes go by their values, as when no list has named them."""
    values = classes.coding.values
    greys = [str(value & 255) for value in values]
    return classes.names in (list(map(masks.show, values)), greys)


def _are_same(names: Sequence[str], class_names: Sequence[str]) -> bool:
    """A name that a list repeats has its value added, as in "crane (2)"."""
    pairs = zip(names, class_names, strict=False)
    are_alike = all(theirs == name or theirs.startswith(f"{name} (") for name, theirs in pairs)
    return are_alike and len(names) == len(class_names)
