"""Turns the classes of a split, which go by their names, into the labels of the model."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from official.datasets import Example, Source, folders, on_host
from official.datasets.formats import Split, Splits, class_list
from official.errors import UserError


def for_model(
    split: Split, model_classes: Sequence[str], is_multi_label: bool, description: str
) -> Source:
    """Returns the split's examples with a "label", or with "has_class" for a multi-label model."""
    if split.is_multi_label and not is_multi_label:
        raise UserError(
            f"Images in {description} have several classes, but these weights give each one.",
            advice="Train a new run on it, from them with --pretrained.",
        )
    if split.names == dict(enumerate(model_classes)) and split.is_multi_label == is_multi_label:
        return split.source

    own_labels = np.arange(len(split.names)) if split.is_multi_label else np.unique(split.labels)
    names = [split.names[label] for label in own_labels.tolist()]
    model_labels = on_host(_indices(names, model_classes, description), tf.int32)
    sorted_labels = on_host(own_labels)

    def relabel(example: Example, key: tf.Tensor) -> Example:
        if split.is_multi_label:
            labels = tf.boolean_mask(model_labels, tf.cast(example["has_class"], tf.bool))
        else:
            labels = tf.gather(model_labels, tf.searchsorted(sorted_labels, example["label"][None]))
        if not is_multi_label:
            return {"image": example["image"], "label": labels[0]}
        has_class = tf.reduce_sum(tf.one_hot(labels, len(model_classes), dtype=tf.int32), axis=0)
        return {"image": example["image"], "has_class": tf.cast(has_class, tf.uint8)}

    return split.source.map(relabel, is_reading=True)


def count(split: Split, model_classes: Sequence[str]) -> list[int]:
    """How many examples each of the model's classes has."""
    if split.is_multi_label:
        labels, counts = np.arange(len(split.names)), split.labels.sum(axis=0, dtype=int)
    else:
        labels, counts = np.unique(split.labels, return_counts=True)
    names = [split.names[label] for label in labels.tolist()]
    by_name = dict(zip(names, counts.tolist(), strict=True))
    return [by_name.get(name, 0) for name in model_classes]


def strata(split: Split) -> np.ndarray:
    """Integers [examples] to hold out by: each one's class, or the rarest of its classes."""
    if not split.is_multi_label:
        return split.labels
    rarest_first = np.argsort(split.labels.sum(axis=0, dtype=int), kind="stable")
    has_class = split.labels[:, rarest_first]
    return np.where(has_class.any(axis=1), has_class.argmax(axis=1), -1)


def named(splits: Splits, class_list_file: str) -> Splits:
    """Gives the classes that the data only numbers the names of a list, and that list's order."""
    listed = class_list.read(folders.existing(class_list_file, "--class_list"))
    numbers = listed.values or range(len(listed.names))
    position_by_number = {number: position for position, number in enumerate(numbers)}

    def position_of(name: str) -> int:
        position = position_by_number.get(int(name)) if name.isdecimal() else None
        if position is None:
            raise UserError(
                f"{listed.path} has no name for the class {name!r}.",
                advice='Its lines count from 0, unless each begins with its number, as "1 cat".',
            )
        return position

    def with_names(split: Split) -> Split:
        positions = {label: position_of(name) for label, name in split.names.items()}
        in_order = sorted(positions, key=positions.__getitem__)
        names = {label: listed.names[positions[label]] for label in in_order}
        return dataclasses.replace(split, names=names)

    return {use: with_names(split) for use, split in splits.items()}


def _indices(names: Sequence[str], model_classes: Sequence[str], description: str) -> list[int]:
    index_by_name = {name: index for index, name in enumerate(model_classes)}
    for name in names:
        if name not in index_by_name:
            raise UserError(
                f"{description} has the class {name!r}, which is not among the "
                f"{len(model_classes)} that the model learns "
                f"({', '.join(model_classes[:3])}, ...).",
                advice="Rename or remove it. If the classes are numbers, --class_list names them.",
            )
    return [index_by_name[name] for name in names]
