"""Reads images that are sorted into a folder for each class.

cat/1.jpg                           No splits.
train/cat/1.jpg, val/cat/2.jpg      Splits above the classes.
cat/train/1.jpg, cat/test/2.jpg     Splits inside them.
train/a/alley/1.jpg                 Letters above the classes, as in Places and SUN.
"""

import collections
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from official.datasets import folders, split_names
from official.datasets.formats import class_naming, class_splits, mask_names
from official.datasets.formats.class_splits import Names, Splits
from official.datasets.formats.image_records import Reading, Record
from official.datasets.listing import Listing
from official.errors import UserError

__all__ = ["ClassFolders", "find", "images_by_class"]

log = logging.getLogger(__name__)

FORMAT = "class folders"

# The images in each folder that has any. A key is the names that lead to the folder.
Tree = dict[tuple[str, ...], list[str]]
TreeBySplit = dict[str | None, tuple[Path, Tree]]  # With the folder that each tree starts at.
Parts = dict[str, tuple[Path, Tree]]  # Likewise for the folders of one split, by name.

_PART_OF_A_DOWNLOAD = re.compile(r"(.*[-_ ])?(part|batch|chunk|shard|fold|images?)[-_ ]?\d+")
_PART_OF_A_SPLIT = re.compile(r".*(part|batch|chunk|shard)[-_ ]?\d+")


class ClassFolders(NamedTuple):
    """A folder, read as class folders."""

    splits: Splits  # "train", "eval" or both. It is empty if no images are in subfolders.
    objection: str  # Why the folders are likely no classes, if they are not.
    warnings: list[str]  # What to tell the user, if this reading is taken.
    unlabelled: Path | None  # A folder such as `val` that has no class folders.


class Layout(NamedTuple):
    """Which images are in which class and split. Most fields are as in `ClassFolders`."""

    # For each split that is used: its folder, and the paths of each class's images.
    by_split: dict[str | None, tuple[Path, dict[str, list[str]]]]
    rejection_reason: str
    warnings: list[str]
    unlabelled: Path | None
    copies: list[Path]  # Folders that hold the classes once more.
    split_folders: list[list[Path]]  # Those of each split that is used, shortest name first.
    doubts: list[UserError]  # Each stops the run, if this reading is taken.

    @property
    def are_classes(self) -> bool:
        has_two_classes = any(len(classes) > 1 for _, classes in self.by_split.values())
        return has_two_classes and not self.rejection_reason

    def read(self) -> Reading[Names]:
        records = [
            Record[Names](path, (name,), split=split)
            for split, (_, classes) in self.by_split.items()
            for name, paths in classes.items()
            for path in paths
        ]
        return Reading(FORMAT, records, states_all_splits=True)

    def splits(self) -> Splits:
        by_use = split_names.by_use(self.by_split)
        made = {use: class_splits.from_files(*of_use) for use, of_use in by_use.items()}
        splits = {use: split for use, split in made.items() if split}
        return class_splits.marking_test(splits, self.by_split)

    def check(self, has_evaluation: bool) -> None:
        if self.doubts:
            raise self.doubts[0]
        class_naming.check_spelling(
            {name: str(folder) for folder, classes in self.by_split.values() for name in classes}
        )
        if self.unlabelled and not has_evaluation:
            raise UserError(
                f"{self.unlabelled} has no class folders, so its images have no labels.",
                advice="Sort them into folders, name a table of their labels with --eval_labels, "
                "or set it aside with --ignore_files.",
            )
        for warning in dict.fromkeys(self.warnings):
            log.warning(warning)


def find(listing: Listing, class_depth: int | None = None) -> ClassFolders:
    """Lists the images in class folders. None is decoded yet.

    Args:
        listing: The data folder.
        class_depth: How many levels of folders make a class's name. By default one, or two where
            the first only sorts the classes by letter.
    """
    found = layout(listing, class_depth)
    warnings = [*found.warnings, *map(str, found.doubts)]
    return ClassFolders(found.splits(), found.rejection_reason, warnings, found.unlabelled)


def layout(listing: Listing, class_depth: int | None) -> Layout:
    root, tree = _innermost(listing.root, _tree(listing))
    parts_by_split, unlabelled = _splits_above(root, tree)
    parts_by_split = split_names.only_used(parts_by_split)
    trees = {split: _joined(root, parts) for split, parts in parts_by_split.items()}
    trees = trees or _splits_inside(root, tree)
    reasons = [] if trees else [_rejection_reason(tree)]
    split_folders = [[root / name for name in parts] for parts in parts_by_split.values()]
    doubts = list(map(_doubt_of_parts, split_folders))

    by_split, warnings, copies = {}, list[str](), []
    for split, (folder, of_split) in split_names.only_used(trees or {None: (root, tree)}).items():
        if classes := _by_class(of_split, class_depth, warnings):
            by_split[split] = folder, classes
        if class_depth is not None:
            continue
        doubts.append(_doubt_of_depths(folder, of_split))
        if copy := _nested_copy(of_split):
            copies.append(folder / copy)
            reasons.append(f"there twice, since {folder / copy} repeats those beside it")
    reason = next(filter(None, reasons), "") if by_split else ""
    return Layout(
        by_split, reason, warnings, unlabelled, copies, split_folders, list(filter(None, doubts))
    )


def _joined(root: Path, parts: Parts) -> tuple[Path, Tree]:
    if len(parts) == 1:
        return next(iter(parts.values()))
    joined: Tree = {}
    for _, tree in parts.values():
        for names, paths in tree.items():
            joined.setdefault(names, []).extend(paths)
    return root, joined


def _doubt_of_parts(of_split: list[Path]) -> UserError | None:
    """train_part1 and train_part2 add up, but train_small may be a version of train."""
    if len(of_split) == 1 or all(_PART_OF_A_SPLIT.fullmatch(f.name.lower()) for f in of_split):
        return None
    return UserError(
        f"Both {of_split[0]} and {of_split[1]} are named for one split.",
        advice="Set one aside with --ignore_files, or move their images into one.",
    )


def _nested_copy(tree: Tree) -> str | None:
    """Some archives hold their classes twice: as cat and dog, and as pets/cat and pets/dog."""
    if all(len(parts) != 1 for parts in tree):
        return None
    classes = _children(tree)
    for name, inner in classes.items():
        below = _children(inner).keys()
        if len(below) > 1 and name not in below and below <= classes.keys():
            return name
    return None


def images_by_class(folder: Path) -> dict[str, list[str]]:
    """Lists the image files of each class.

    Args:
        folder: A folder whose subfolders are classes.

    Returns:
        For each subfolder's name, the paths of the images at any depth below it. Both are sorted.
    """
    return {
        folders.plain(class_folder.name): list(folders.images_below(class_folder))
        for class_folder in folders.folders_in(folder)
    }


def _tree(listing: Listing) -> Tree:
    by_folder = collections.defaultdict(list)
    for path in mask_names.without_masks(listing.with_suffix(*folders.IMAGE_SUFFIXES)):
        by_folder[os.path.dirname(listing.relative(path))].append(path)
    return {Path(folder).parts: paths for folder, paths in by_folder.items()}


def _children(tree: Tree) -> dict[str, Tree]:
    children: dict[str, Tree] = collections.defaultdict(dict)
    for parts, paths in tree.items():
        if parts:
            children[parts[0]][parts[1:]] = paths
    return children


def _innermost(root: Path, tree: Tree) -> tuple[Path, Tree]:
    """Goes down while one folder, which is no split and no class, holds all the others."""
    while len(children := _children(tree)) == 1:
        [(name, inner)] = children.items()
        if split_names.is_split(name) or not _children(inner):
            break
        root, tree = root / name, inner
    return root, tree


def _splits_above(root: Path, tree: Tree) -> tuple[dict[str | None, Parts], Path | None]:
    """A folder without subfolders is no split: it holds unlabelled images, or the class "train"."""
    by_split: dict[str | None, Parts] = {}
    flat = []
    children = _children(tree)
    for name in sorted(filter(split_names.split_named, children), key=len):
        folder, inner = root / name, children[name]
        # An archive may have been unpacked into its own folder, and Kaggle adds "images".
        while len(below := _children(inner)) == 1:
            [only] = below
            if only.lower() not in (name.lower(), *mask_names.IMAGE_WORDS):
                break
            folder, inner = folder / only, below[only]
        if below:
            by_split.setdefault(split_names.split_named(name), {})[name] = folder, inner
        elif split_names.split_named(name) not in ("train", "test"):  # Tests often have no labels.
            flat.append(folder)
    return by_split, flat[0] if by_split and flat else None


def _splits_inside(root: Path, tree: Tree) -> TreeBySplit:
    in_classes = {parts: paths for parts, paths in tree.items() if parts}
    if not all(len(parts) > 1 and split_names.is_split(parts[1]) for parts in in_classes):
        return {}
    by_split: TreeBySplit = {}
    for (class_name, split_name, *below), paths in in_classes.items():
        _, classes = by_split.setdefault(split_names.split_named(split_name), (root, {}))
        classes.setdefault((class_name, *below), []).extend(paths)
    return by_split


def _rejection_reason(tree: Tree) -> str:
    """Looks at folders that would be the classes of data without splits."""
    names = list(_children(tree))
    like_splits = [name for name in names if split_names.split_named(name)]
    uses = split_names.by_use(dict.fromkeys(map(split_names.split_named, like_splits)))
    if len(uses) == 2 or like_splits == names:
        return f"named like splits ({_listed(like_splits)})"
    roles = list(map(mask_names.role, names))
    if all(roles) and ("images" in roles or len(roles) == 1):  # "mask" and "no_mask" are classes.
        return f"named for images or masks ({_listed(names)})"
    if all(_PART_OF_A_DOWNLOAD.fullmatch(name.lower()) for name in names):
        return f"named like the parts of a download ({_listed(names)})"
    if splits := [name for name in names if split_names.is_split(name) and name.lower() != "train"]:
        return f"in part named like splits ({_listed(splits)})"
    return ""


def _by_class(tree: Tree, class_depth: int | None, warnings: list[str]) -> dict[str, list[str]]:
    tree = {parts: paths for parts, paths in tree.items() if parts}
    has_two_levels = all(len(parts) > 1 for parts in tree)
    by_letter = has_two_levels and all(len(p[0]) == 1 and _starts_with(*p[:2]) for p in tree)
    if class_depth is None and has_two_levels and not by_letter:
        _warn_of_second_level(tree, warnings)

    paths_by_class: dict[str, list[str]] = collections.defaultdict(list)
    for parts, paths in tree.items():
        # Below a letter, each folder with images is a class, such as a/arena/hockey.
        name = parts[1:] if by_letter and class_depth is None else parts[: class_depth or 1]
        paths_by_class[folders.as_text("/".join(name))] += paths
    for paths in paths_by_class.values():
        paths.sort(key=lambda path: folders.plain(path).split(os.sep))
    return dict(sorted(paths_by_class.items()))


def _starts_with(letter: str, name: str) -> bool:
    return letter.isalpha() and name.lower().startswith(letter.lower()) and len(name) > 1


def _warn_of_second_level(tree: Tree, warnings: list[str]) -> None:
    second_level = list(dict.fromkeys(parts[:2] for parts in tree))
    if len(second_level) > len(_children(tree)):
        first, second = second_level[0]
        warnings.append(
            f"The classes are folders such as {first}, which have folders in them. "
            f"--class_depth 2 would make them such as {first}/{second}. --class_depth 1 keeps them."
        )


def _doubt_of_depths(folder: Path, tree: Tree) -> UserError | None:
    """Beside a folder of images, one that has only folders may hold all the classes."""
    if all(len(parts) != 1 for parts in tree):
        return None
    for name, inner in _children(tree).items():
        if () not in inner and len(below := _children(inner)) > 1:
            return UserError(
                f"{folder / name} could be one class, but has folders such as {_listed(below)}.",
                advice="If those are the classes, give it as --data_dir. If it is one, give "
                "--class_depth 1.",
            )
    return None


def _listed(names: Iterable[str]) -> str:
    return " and ".join(list(names)[:2])
