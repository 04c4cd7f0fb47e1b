"""Tells which split a name stands for, and which splits are trained and evaluated on."""

import re
from collections.abc import Container, Mapping
from typing import TypeVar

T = TypeVar("T")

TRAIN_NAMES = ("train", "training")
EVAL_NAMES = ("val", "valid", "validation", "test")  # The first that exists is used.

_SYNONYMS = {
    "training": "train",
    "testing": "test",
    "eval": "validation",
    "evaluation": "validation",
}
_JOINED_NOUN = re.compile(r"(data|dataset|set|images)$")  # As in "TrainDataset" and "testset".
_ABBREVIATIONS = {"-TR": "train", "-TE": "test"}  # As in "DUTS-TR".


def words(name: str) -> list[str]:
    """The words and numbers of a name or a path: "instances_val2017" has "val" and "2017"."""
    return re.findall(r"[a-z]+|\d+", name.lower())


def split_named(name: str) -> str | None:
    """Returns "train", one of `EVAL_NAMES`, or None if a name has no such word."""
    bare_words = (_JOINED_NOUN.sub("", word) for word in words(name))
    present = {_SYNONYMS.get(word, word) for word in bare_words}
    named = (split for split in ("train", *EVAL_NAMES) if split in present)
    return next(named, _ABBREVIATIONS.get(name[-3:]))


def is_split(name: str) -> bool:
    """Whether a whole name is that of a split, such as "train" or "Validation"."""
    return name.lower() in TRAIN_NAMES + EVAL_NAMES


def by_use(by_split: Mapping[str | None, T]) -> dict[str, T]:
    """Chooses, among the results of `split_named`, what to train on and what to evaluate on."""
    preferences = {"train": ("train", None), "eval": EVAL_NAMES}
    best = {use: [s for s in splits if s in by_split][:1] for use, splits in preferences.items()}
    return {use: by_split[split] for use, splits in best.items() for split in splits}


def needed(by_use: Mapping[str, T], eval_only: bool) -> dict[str, T]:
    """Those of the results of `by_use` that must be read, the training split first."""
    uses = ["eval"] if eval_only and "eval" in by_use else ["train", "eval"]
    return {use: by_use[use] for use in uses if use in by_use}


def only_used(by_split: Mapping[str | None, T]) -> dict[str | None, T]:
    """The splits that `by_use` chooses, under their own names."""
    chosen = by_use({split: split for split in by_split})
    return {split: by_split[split] for split in chosen.values()}


def has_only_test(splits: Container[str | None]) -> bool:
    """Whether `by_use` would evaluate on a test split, given these results of `split_named`."""
    return next((name for name in EVAL_NAMES if name in splits), None) == "test"
