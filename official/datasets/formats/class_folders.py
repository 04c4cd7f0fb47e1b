"""Reads images that are sorted into a folder for each class.

cat/1.jpg                           No splits.
train/cat/1.jpg, val/cat/2.jpg      Splits above the classes.
cat/train/1.jpg, cat/test/2.jpg     Splits inside them.
train/a/alley/1.jpg                 Letters above the classes, as in Places and SUN.
"""

import collections
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from official.datasets import folders
from official.datasets.formats import class_splits, mask_names
from official.datasets.formats.class_splits import Split, Splits
from official.datasets.listing import Listing

__all__ = ["ClassFolders", "find", "images_by_class"]

# The images in each folder that has any. A key is the names that lead to the folder.
Tree = dict[tuple[str, ...], list[str]]
TreeBySplit = dict[str | None, tuple[Path, Tree]]  # With the folder that each tree starts at.

_PART_OF_A_DOWNLOAD = re.compile(r"(.*[-_ ])?(part|batch|chunk|shard|fold|images?)[-_ ]?\d+")


class ClassFolders(NamedTuple):
    """A folder, read as class folders."""

    splits: Splits  # "train", "eval" or both. It is empty if no images are in subfolders.
    objection: str  # Why the folders are likely no classes, if they are not.
    warnings: list[str]  # What to tell the user, if this reading is taken.
    unlabelled: Path | None  # A folder such as `val` that has no class folders.


def find(listing: Listing, class_depth: int | None = None) -> ClassFolders:
    """Lists the images in class folders. None is decoded yet.

    Args:
        listing: The data folder.
        class_depth: How many levels of folders make a class's name. By default one, or two where
            the first only sorts the classes by letter.
    """
    root, tree = _innermost(listing.root, _tree(listing))
    warnings: list[str] = []
    by_split, unlabelled = _splits_above(root, tree)
    by_split = by_split or _splits_inside(root, tree)
    objection = "" if by_split else _objection(tree, warnings)

    splits = {}
    for use, (folder, classes) in folders.by_use(by_split or {None: (root, tree)}).items():
        if split := _as_split(folder, classes, class_depth, warnings):
            splits[use] = split
    return ClassFolders(
        class_splits.marking_test(splits, by_split), objection, warnings, unlabelled
    )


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
        if folders.is_split(name) or not _children(inner):
            break
        root, tree = root / name, inner
    return root, tree


def _splits_above(root: Path, tree: Tree) -> tuple[TreeBySplit, Path | None]:
    """A folder without subfolders is no split: it holds unlabelled images, or the class "train"."""
    by_split: TreeBySplit = {}
    flat = []
    children = _children(tree)
    for name in sorted(filter(folders.split_named, children), key=len):
        folder, inner = root / name, children[name]
        # An archive may have been unpacked into its own folder, and Kaggle adds "images".
        while len(below := _children(inner)) == 1:
            [only] = below
            if only.lower() not in (name.lower(), *mask_names.IMAGE_WORDS):
                break
            folder, inner = folder / only, below[only]
        if below:
            by_split.setdefault(folders.split_named(name), (folder, inner))
        elif folders.split_named(name) not in ("train", "test"):  # Tests often have no labels.
            flat.append(folder)
    return by_split, flat[0] if by_split and flat else None


def _splits_inside(root: Path, tree: Tree) -> TreeBySplit:
    in_classes = {parts: paths for parts, paths in tree.items() if parts}
    if not all(len(parts) > 1 and folders.is_split(parts[1]) for parts in in_classes):
        return {}
    by_split: TreeBySplit = {}
    for (class_name, split_name, *below), paths in in_classes.items():
        _, classes = by_split.setdefault(folders.split_named(split_name), (root, {}))
        classes.setdefault((class_name, *below), []).extend(paths)
    return by_split


def _objection(tree: Tree, warnings: list[str]) -> str:
    """Looks at folders that would be the classes of data without splits."""
    names = list(_children(tree))
    like_splits = [name for name in names if folders.split_named(name)]
    uses = folders.by_use(dict.fromkeys(map(folders.split_named, like_splits)))
    if len(uses) == 2 or like_splits == names:
        return f"named like splits ({_listed(like_splits)})"
    roles = list(map(mask_names.role, names))
    if all(roles) and ("images" in roles or len(roles) == 1):  # "mask" and "no_mask" are classes.
        return f"named for images or masks ({_listed(names)})"
    if all(_PART_OF_A_DOWNLOAD.fullmatch(name.lower()) for name in names):
        return f"named like the parts of a download ({_listed(names)})"
    for name in like_splits:
        if folders.is_split(name) and name.lower() != "train":
            warnings.append(f"The folder {name} is read as a class. If it is none, move it away.")
    return ""


def _as_split(
    folder: Path, tree: Tree, class_depth: int | None, warnings: list[str]
) -> Split | None:
    tree = {parts: paths for parts, paths in tree.items() if parts}
    has_two_levels = all(len(parts) > 1 for parts in tree)
    by_letter = has_two_levels and all(len(p[0]) == 1 and _starts_with(*p[:2]) for p in tree)
    if class_depth is None and has_two_levels and not by_letter:
        _warn_of_second_level(tree, warnings)
    elif class_depth is None and not has_two_levels:
        tree = _without_nested_copy(folder, tree, warnings)
        _warn_of_mixed_depths(folder, tree, warnings)

    paths_by_class: dict[str, list[str]] = collections.defaultdict(list)
    for parts, paths in tree.items():
        # Below a letter, each folder with images is a class, such as a/arena/hockey.
        name = parts[1:] if by_letter and class_depth is None else parts[: class_depth or 1]
        paths_by_class[folders.as_text("/".join(name))] += paths
    for paths in paths_by_class.values():
        paths.sort(key=lambda path: folders.plain(path).split(os.sep))
    return class_splits.from_files(folder, dict(sorted(paths_by_class.items())))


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


def _without_nested_copy(folder: Path, tree: Tree, warnings: list[str]) -> Tree:
    """Some archives hold their classes twice: as cat and dog, and as pets/cat and pets/dog."""
    classes = _children(tree)
    for name, inner in classes.items():
        below = _children(inner).keys()
        if len(below) > 1 and below <= classes.keys() - {name}:
            warnings.append(f"{folder / name} repeats the classes beside it, and is not used.")
            return {parts: paths for parts, paths in tree.items() if parts[0] != name}
    return tree


def _warn_of_mixed_depths(folder: Path, tree: Tree, warnings: list[str]) -> None:
    for name, inner in _children(tree).items():
        if () not in inner and len(below := _children(inner)) > 1:
            warnings.append(
                f"{folder / name} is read as one class, but has folders such as {_listed(below)}. "
                "If those are the classes, give it as --data_dir. --class_depth 1 keeps it."
            )
            return


def _listed(names: Iterable[str]) -> str:
    return " and ".join(list(names)[:2])
