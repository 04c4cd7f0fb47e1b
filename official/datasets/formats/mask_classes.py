"""Works out a data set's classes from the values in all of its masks, and from its class list.

colours    RGB masks, or palettes that differ from file to file. Each colour is a class.
shades     A few greys far apart, such as 0, 128 and 255. Each grey is a class.
indices    Greys or palette indices that are the classes' numbers. 255 is ignored.
"""

import collections
import dataclasses
import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from official.datasets.formats import mask_greys, mask_noise, mask_values, masks
from official.datasets.formats.class_list import ClassList
from official.datasets.formats.mask_values import Summary, Values
from official.datasets.formats.masks import Coding
from official.datasets.formats.pages import Page
from official.errors import UserError

__all__ = ["Classes", "infer"]

log = logging.getLogger(__name__)

_MAX_CLASSES = masks.IGNORED  # Labels are bytes, and the last one marks ignored pixels.
_IGNORE_NOTHING = -1  # As a value of --ignore_label. Masks that do have it mean void by it.
_VOC_VOID_COLOUR = masks.COLOUR + 0xE0E0C0


class Classes(NamedTuple):
    """A data set's classes."""

    coding: Coding
    names: list[str]  # One for each of `coding.values`.


def infer(
    summaries: Mapping[Page, Summary],
    listed: ClassList,
    *,
    num_classes: int | None = None,
    ignore_label: int | None = None,
) -> Classes:
    """Decides which mask value is which class.

    Args:
        summaries: Of every mask in the data set.
        listed: The data set's class list, which may be empty.
        num_classes: How many classes there are, if the user has said so.
        ignore_label: The mask value to ignore, or -1 for none. By default it is 255 among
            indices, and VOC's void colour among colours.

    Returns:
        The coding and the class names. Where no class list fits, classes are named by value.

    Raises:
        UserError: If the masks have only one class or too many, or can be read in two ways.
    """
    coding, names = _by_table(summaries, listed, num_classes, ignore_label) or _by_values(
        mask_values.gather(summaries), listed, num_classes, ignore_label
    )
    check_count(len(coding.values))
    return Classes(coding, _told_apart(names, coding, listed))


def check_count(count: int) -> None:
    if count < 2:
        raise UserError("The masks have only one class.")
    if count > _MAX_CLASSES:
        raise _too_many_error(count)


def _by_table(
    summaries: Mapping[Page, Summary],
    listed: ClassList,
    num_classes: int | None,
    ignore_label: int | None,
) -> Classes | None:
    """The table's colours are the classes, unless the masks hold indices and not those colours."""
    if not listed.colours:
        return None
    table = masks.pack_rgb(np.array(listed.colours)).tolist()
    ignored = _ignored_colour(ignore_label)
    if ignore_label is None and ignored in table and not listed.is_void(table.index(ignored)):
        ignored = None

    shown = Values(summaries, by_colour=True)
    in_masks = (
        np.asarray(masks.pack_grey(shown.distinct)) if shown.are_shown_greys else shown.distinct
    )
    is_known = np.isin(in_masks, [*table, ignored or 0])
    is_noisy = not is_known.all() and _is_noise(shown, is_known)
    if not (is_known.all() or is_noisy):
        stored = mask_values.gather(summaries)
        if not stored.are_colours and not stored.are_shown_greys:
            if stored.are_indices and num_classes is None:
                raise UserError(
                    f"The masks' palette does not have the colours of {listed.path}.",
                    advice="If the masks' numbers go by the order of that list, give "
                    f"--num_classes {len(listed.names)}. Otherwise mend its colours.",
                )
            return None
    listed.check_colours_differ()

    name_by_colour = dict(zip(table, listed.names, strict=True))
    name_by_colour.pop(ignored, None)
    coding = Coding(list(name_by_colour), ignored)
    if is_noisy:
        coding = mask_noise.snapping(coding, shown)
    elif not is_known.all():
        stray = int(in_masks[~is_known][0])
        page = next(page for page, summary in summaries.items() if stray in summary.mask.colours())
        raise UserError(
            f"{page} has the colour {masks.show(stray)}, which {listed.path} lacks.",
            advice="Add it there, or fix the mask.",
        )
    return Classes(coding, list(name_by_colour.values()))


def _is_noise(shown: Values, is_known: np.ndarray) -> bool:
    """Whether the values that a table lacks come from compression or smoothing."""
    if shown.lossy_pages:
        return True
    drawn = mask_noise.classes_under_noise(shown, None)
    return drawn is not None and bool(np.isin(drawn, shown.distinct[is_known]).all())


def _by_values(
    values: Values, listed: ClassList, num_classes: int | None, ignore_label: int | None
) -> Classes:
    if len(values.distinct) == 1:
        raise UserError(
            f"All masks hold only {masks.show(values.distinct[0])}, such as {values.richest()[0]}.",
            advice="Save their labels as PNG, in the colours and not in the transparency.",
        )
    has_minus_one = _IGNORE_NOTHING in values.distinct
    if ignore_label is None and has_minus_one and len(values.distinct) > 2:
        ignore_label = _IGNORE_NOTHING
    stated_count = num_classes or listed.count
    drawn = None
    if values.lossy_pages or (stated_count or 0) < len(values.distinct) - 1:
        drawn = mask_noise.classes_under_noise(values, stated_count)
    if not drawn and len(values.distinct) > _MAX_CLASSES + 1 and num_classes != 2:
        if values.are_colours and values.is_solid.mean() < 0.5:
            raise mask_noise.smoothed_error(values)
        raise _too_many_error(len(values.distinct))

    if (
        not drawn
        and not listed.values
        and (coding := mask_noise.merging_objects(values, stated_count))
    ):
        classes = Classes(coding, listed.names_of_object() or ["background", "object"])
    elif values.are_colours:
        classes = _by_colour(values, drawn, listed, num_classes, ignore_label)
    else:
        classes = Classes(*mask_greys.interpret(values, drawn, listed, num_classes, ignore_label))

    coding = classes.coding
    if coding.ignored == _IGNORE_NOTHING and not has_minus_one:
        coding = dataclasses.replace(coding, ignored=None)
    if drawn:
        coding = mask_noise.snapping(coding, values)
    return Classes(_as_colours(coding) if values.are_shown_greys else coding, classes.names)


def _by_colour(
    values: Values,
    drawn: list[int] | None,
    listed: ClassList,
    num_classes: int | None,
    ignore_label: int | None,
) -> Classes:
    ignored = _ignored_colour(ignore_label)
    colours = [colour for colour in drawn or values.distinct.tolist() if colour != ignored]
    is_scattered = len(colours) > mask_noise.FEW_VALUES and values.is_solid.mean() < 0.5
    if is_scattered and num_classes != len(colours):
        raise mask_noise.smoothed_error(values)
    if num_classes not in (None, len(colours)):
        raise UserError(
            f"--num_classes is {num_classes}, but the masks have {len(colours)} colours.",
            advice="Drop the flag, or list the classes' colours in class_dict.csv.",
        )

    is_object_on_black = len(colours) == 2 and colours[0] == masks.COLOUR
    if is_object_on_black and listed.names_of_object():
        return Classes(Coding(colours, ignored), listed.names_of_object())
    if listed.names:
        raise UserError(
            f"The masks have colours, and {listed.path} does not say which class has which.",
            advice="List them in class_dict.csv, with the columns name, r, g and b. Or set it "
            "aside with --ignore_files.",
        )
    return Classes(Coding(colours, ignored), list(map(masks.show, colours)))


def _ignored_colour(ignore_label: int | None) -> int | None:
    if ignore_label == _IGNORE_NOTHING:
        return None
    return _VOC_VOID_COLOUR if ignore_label is None else int(masks.pack_grey(ignore_label))


def _as_colours(coding: Coding) -> Coding:
    """Makes a coding of greys go by what each file shows, and not by its indices."""
    greys = [int(masks.pack_grey(value)) for value in coding.values]
    ignored = None if coding.ignored is None else int(masks.pack_grey(coding.ignored))
    return dataclasses.replace(coding, values=greys, ignored=ignored)


def _told_apart(names: list[str], coding: Coding, listed: ClassList) -> list[str]:
    """Scores are kept by name, so a name that repeats gets its mask value."""
    repeated = [name for name, count in collections.Counter(names).items() if count > 1]
    if repeated:
        log.warning(f"{listed.path} has {repeated[0]!r} more than once. Each is a class.")
    return [
        f"{name} ({masks.show(value)})" if name in repeated else name
        for name, value in zip(names, coding.values, strict=True)
    ]


def _too_many_error(count: int) -> UserError:
    return UserError(
        f"The masks have {count:,} classes, and the limit is {_MAX_CLASSES}.",
        advice="Merge some. If the values number objects (instances), --num_classes 2 tells "
        "those from the background.",
    )
