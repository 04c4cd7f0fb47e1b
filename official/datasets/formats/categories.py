"""Turns the categories of annotation files into the class labels of a model.

A category has an id and a name in its file. A label is an index into the model's list of classes.
Splits may number their categories differently, so categories are matched by name.
"""

import collections
import logging
from collections.abc import Sequence

from official.datasets import folders
from official.datasets.formats.objects import Annotations
from official.errors import UserError

__all__ = ["MAX_ID", "labels_by_id", "merge"]

log = logging.getLogger(__name__)

MAX_ID = 2**63 - 1  # The largest category id, since an export holds them as int64.


def merge(splits: Sequence[Annotations]) -> dict[str, int]:
    """Lists the categories that have an object in any split.

    Args:
        splits: The annotations of each split. If a name has several ids, the first split's is kept.

    Returns:
        The id of each category by its name, ordered by id and then by name.
    """
    ids_by_name: dict[str, int] = {}
    for annotations in splits:
        for category_id, name in _distinct_names(annotations).items():
            if abs(category_id) > MAX_ID:
                raise UserError(
                    f"The id of the category {name[:80]!r} in {annotations.origin} does not fit "
                    "64 bits.",
                    advice="Number the categories anew.",
                )
            ids_by_name.setdefault(name, category_id)
    ordered_names = sorted(ids_by_name, key=lambda name: (ids_by_name[name], name))
    return {name: ids_by_name[name] for name in ordered_names}


def check_spelling(splits: Sequence[Annotations]) -> None:
    """Refuses one class under two spellings, and warns of a class that only evaluation has."""
    first_seen: dict[str, tuple[str, Annotations]] = {}
    for annotations in splits:
        own_names = set(annotations.categories.values())
        for name in sorted(own_names):
            other, owner = first_seen.setdefault(_spelling(name), (name, annotations))
            if other != name and owner is not annotations and other not in own_names:
                raise UserError(
                    f"{owner.origin} has the category {other!r}, and {annotations.origin} has "
                    f"{name!r}.",
                    advice="Spell them alike, or more unlike if they are two classes.",
                )
            if other != name and owner is annotations:
                log.warning(f"{owner.origin} has both {other!r} and {name!r}, as two classes.")
    for evaluated in splits[1:]:
        if unseen := set(evaluated.categories.values()) - set(splits[0].categories.values()):
            log.warning(
                f"{evaluated.origin} has {len(unseen)} categories that are not trained on, such "
                f"as {min(unseen)!r}."
            )


def _spelling(name: str) -> str:
    return folders.class_name(name).casefold().replace("_", " ").replace("-", " ")


def labels_by_id(annotations: Annotations, class_names: Sequence[str]) -> dict[int, int]:
    """Matches the categories of one split to a model's classes.

    Args:
        annotations: The split.
        class_names: The model's classes, in the order of their labels.

    Returns:
        The label for each of the split's category ids.

    Raises:
        UserError: A category is not among the classes.
    """
    labels_by_name = {name: label for label, name in enumerate(class_names)}
    labels = {}
    for category_id, name in _distinct_names(annotations).items():
        if name not in labels_by_name:
            raise UserError(
                f"{annotations.origin} has the category {name!r}, which these weights do not know.",
                advice="Train a new run on it, from them with --pretrained.",
            )
        labels[category_id] = labels_by_name[name]
    return labels


def _distinct_names(annotations: Annotations) -> dict[int, str]:
    """Returns the names by id. Categories that share a name get their id added: "crane (7)"."""
    name_counts = collections.Counter(annotations.categories.values())
    names = {}
    for category_id, name in annotations.categories.items():
        is_shared = name_counts[name] > 1
        names[category_id] = f"{name} ({category_id})" if is_shared else name
    return names
