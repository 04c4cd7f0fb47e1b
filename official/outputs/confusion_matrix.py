"""Draws a confusion matrix."""

from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

from official.outputs.contact_sheet import shortened

__all__ = ["draw"]

Confusion = Mapping[str, Mapping[str, int]]  # For each true class, the count of each answer.

_MOST_CLASSES = 40
_CELL = 44
_NAMES = 150  # The room for the classes' names, on the left and at the top.
_TITLE = 28
_LEAST_WIDTH = 520  # The title needs it.
_RIGHT, _WRONG = (20, 110, 60), (190, 40, 30)


def draw(confusion: Confusion, class_names: Sequence[str]) -> Image.Image:
    """Draws a row for each true class. A cell is as dark as its share of the row.

    Args:
        confusion: From `class_report.summarize`.
        class_names: Of many, only the most confused are drawn.
    """
    names = _worst(confusion, class_names)
    side = _NAMES + len(names) * _CELL + 8
    picture = Image.new("RGB", (max(side, _LEAST_WIDTH), _TITLE + side), "white")
    pen = _pen(picture)
    title = "Rows are the true classes, and columns the answers."
    if len(names) < len(class_names):
        title += f" These are the {len(names)} most confused of {len(class_names):,}."
    pen.text((8, 8), title, fill="black")

    # The columns' names are those of the rows, turned upright.
    picture.paste(_name_strip(names, align_right=True), (0, _TITLE + _NAMES))
    picture.paste(_name_strip(names, align_right=False).rotate(90, expand=True), (_NAMES, _TITLE))

    for row, truth in enumerate(names):
        answers = confusion.get(truth, {})
        for column, answer in enumerate(names):
            count = answers.get(answer, 0)
            share = count / max(sum(answers.values()), 1)
            darkest = _RIGHT if answer == truth else _WRONG
            colour = tuple(round(255 + share * (value - 255)) for value in darkest)
            left, top = _NAMES + column * _CELL, _TITLE + _NAMES + row * _CELL
            pen.rectangle((left, top, left + _CELL, top + _CELL), colour, outline="lightgray")
            if count:
                centre = (left + _CELL / 2, top + _CELL / 2)
                pen.text(centre, str(count), "white" if share > 0.6 else "black", anchor="mm")
    return picture


def _worst(confusion: Confusion, class_names: Sequence[str]) -> list[str]:
    """The classes that take part in the most mistakes, in their own order."""
    mistakes = dict.fromkeys(class_names, 0)
    for truth, answers in confusion.items():
        for answer in answers.keys() - {truth}:
            mistakes[truth] += answers[answer]
            mistakes[answer] += answers[answer]
    worst = set(sorted(class_names, key=lambda name: -mistakes[name])[:_MOST_CLASSES])
    return [name for name in class_names if name in worst]


def _name_strip(names: Sequence[str], align_right: bool) -> Image.Image:
    strip = Image.new("RGB", (_NAMES, len(names) * _CELL), "white")
    pen = _pen(strip)
    x, anchor = (_NAMES - 6, "rm") if align_right else (6, "lm")
    for row, name in enumerate(names):
        pen.text(
            (x, (row + 0.5) * _CELL), shortened(pen, name, _NAMES - 12), "black", anchor=anchor
        )
    return strip


def _pen(picture: Image.Image) -> ImageDraw.ImageDraw:
    pen = ImageDraw.Draw(picture)
    pen.font = ImageFont.load_default(size=14)
    return pen
