"""Reads Tiny ImageNet, whose classes go by WordNet ids such as n01443537.

train/n01443537/images/n01443537_0.JPEG
val/images/val_0.JPEG
val/val_annotations.txt    Each line has a file name, its WordNet id and a box.
words.txt                  Each line has a WordNet id and its synonyms. It is optional.
"""

from pathlib import Path

from official import files
from official.datasets import folders, text
from official.datasets.formats import class_folders, class_splits
from official.datasets.formats.class_splits import Names, Split, Splits
from official.datasets.formats.image_records import Reading, Record
from official.datasets.listing import Listing
from official.errors import UserError

__all__ = ["read_splits"]

_ANNOTATIONS = "val_annotations.txt"
_SPLIT_NAMES = {"train": "train", "eval": "val"}


def read(listing: Listing) -> Reading[Names] | None:
    """Returns None unless the folder is Tiny ImageNet's, or holds only such a one."""
    for root in folders.nested(listing.root):
        if splits := read_splits(root):
            listed = set(listing.files)
            records = [
                Record[Names](str(path), (split.names[label],), split=_SPLIT_NAMES[use])
                for use, split in splits.items()
                for path, label in zip(split.files[0], split.labels.tolist(), strict=True)
                if path in listed or not files.exists(path)  # Reading it names a missing one.
            ]
            other_files = listing.with_suffix("words.txt", _ANNOTATIONS)
            boxes = listing.with_suffix("_boxes.txt")
            return Reading("Tiny ImageNet", records, other_files, boxes, states_all_splits=True)
    return None


def read_splits(root: Path) -> Splits:
    """Lists the images of Tiny ImageNet. None is decoded yet.

    Args:
        root: The folder that holds `train` and `val`.

    Returns:
        The splits, with class names such as "n01443537 goldfish". It is empty if the folder is
        not Tiny ImageNet's.
    """
    train_folder = folders.child(root, ["train"])
    val_folder = folders.child(root, ["val"])
    if train_folder is None or val_folder is None or not files.exists(val_folder / _ANNOTATIONS):
        return {}

    name_by_id = _read_class_names(root / "words.txt")
    train = _named_split(train_folder, class_folders.images_by_class(train_folder), name_by_id)
    evaluation = _named_split(val_folder, _validation_images(val_folder), name_by_id)
    splits = {"train": train, "eval": evaluation}
    return {split_name: split for split_name, split in splits.items() if split is not None}


def _named_split(
    folder: Path, paths_by_id: dict[str, list[str]], name_by_id: dict[str, str]
) -> Split | None:
    paths_by_class = {}
    for wordnet_id, paths in paths_by_id.items():
        class_name = name_by_id.get(wordnet_id, wordnet_id)
        paths_by_class[class_name] = paths
    return class_splits.from_files(folder, paths_by_class)


def _validation_images(val_folder: Path) -> dict[str, list[str]]:
    """Returns the paths for each WordNet id.

    Many people sort these images into class folders, either in `val` or in `val/images`. The
    annotations then no longer say where the files are.
    """
    images_folder = folders.child(val_folder, ["images"])
    if images_folder is None:
        return class_folders.images_by_class(val_folder)
    if folders.folders_in(images_folder):
        return class_folders.images_by_class(images_folder)
    return _read_annotations(val_folder / _ANNOTATIONS, images_folder)


def _read_annotations(path: Path, images_folder: Path) -> dict[str, list[str]]:
    paths_by_id: dict[str, list[str]] = {}
    rows = [line.split() for line in text.read_lines(path)]
    for row in sorted(rows):
        file_name = row[0]
        is_bare_name = Path(file_name).name == file_name  # A path could lead out of the folder.
        if len(row) < 2 or not is_bare_name:
            raise UserError(f"The line for {file_name} in {path} must be a file name and a class.")
        wordnet_id = row[1]
        paths_by_id.setdefault(wordnet_id, []).append(str(images_folder / file_name))
    return paths_by_id


def _read_class_names(path: Path) -> dict[str, str]:
    """Names each class by its id and first synonym. The id tells two kinds of "crane" apart."""
    if not (files.exists(path) and folders.is_own(path, path.parent)):
        return {}
    name_by_id = {}
    for line in text.read_lines(path):
        columns = line.split(maxsplit=1)  # ["n01443537", "goldfish, Carassius auratus"]
        wordnet_id = columns[0]
        id_and_synonyms = " ".join(columns)
        name_by_id[wordnet_id] = id_and_synonyms.split(",")[0]
    return name_by_id
