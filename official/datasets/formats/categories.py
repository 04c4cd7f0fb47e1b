"""Turns the categories of annotation files into the class labels of a model.

A category has an id and a name in its file. A label is an index into the model's list of classes.
Splits may number their categories differently, so categories are matched by name.
"""

import collections
import logging
from collections.abc import Iterable, Mapping, Sequence

from official.datasets.formats import class_naming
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
    shared = shared_names(annotations.categories for annotations in splits)
    for annotations in splits:
        for category_id, name in annotations.categories.items():
            if abs(category_id) > MAX_ID:
                raise UserError(
                    f"The id of the category {name[:80]!r} in {annotations.origin} does not fit "
                    "64 bits.",
                    advice="Number the categories anew.",
                )
            class_name = _numbered(name, category_id) if name in shared else name
            ids_by_name.setdefault(class_name, category_id)
    ordered_names = sorted(ids_by_name, key=lambda name: (ids_by_name[name], name))
    return {name: ids_by_name[name] for name in ordered_names}


def check_spelling(splits: Sequence[Annotations]) -> None:
    """Refuses one class under two spellings, and warns of a class that only evaluation has."""
    places: dict[str, str] = {}
    for annotations in splits:
        for name in annotations.categories.values():
            places.setdefault(name, annotations.origin)
    class_naming.check_spelling(places)
    for evaluated in splits[1:]:
        if unseen := set(evaluated.categories.values()) - set(splits[0].categories.values()):
            log.warning(
                f"{evaluated.origin} has {len(unseen)} categories that are not trained on, such "
                f"as {min(unseen)!r}."
            )


def check_shared_names(splits: Sequence[Annotations]) -> None:
    """Only their ids tell categories of one name apart, so the splits must agree on those."""
    for name in sorted(shared_names(annotations.categories for annotations in splits)):
        ids = [{id for id, own in each.categories.items() if own == name} for each in splits]
        if set().union(*ids) not in ids:
            origins = " and ".join(annotations.origin for annotations in splits)
            raise UserError(
                f"{origins} have several categories called {name[:80]!r}, under different ids.",
                advice="Give each its own name.",
            )


def shared_names(lists: Iterable[Mapping[int, str]]) -> set[str]:
    """The names that any one of these lists gives to several ids."""
    counts = (collections.Counter(names.values()) for names in lists)
    return {name for of_list in counts for name, count in of_list.items() if count > 1}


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
    shared = shared_names([annotations.categories])
    for category_id, name in annotations.categories.items():
        numbered = _numbered(name, category_id)
        if name in shared or (name not in labels_by_name and numbered in labels_by_name):
            name = numbered
        if name not in labels_by_name:
            raise UserError(
                f"{annotations.origin} has the category {name!r}, which these weights do not know.",
                advice="Train a new run on it, from them with --pretrained.",
            )
        labels[category_id] = labels_by_name[name]
    return labels


def _numbered(name: str, category_id: int) -> str:
    """The class of a category that shares its name, such as "crane (7)"."""
    return f"{name} ({category_id})"
