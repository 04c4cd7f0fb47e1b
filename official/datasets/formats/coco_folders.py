"""Opens a folder of COCO data: finds its annotation files, and the images that they name.

Images are looked for inside the folder only, whatever paths the annotations give.
"""

import collections
import functools
import os
import re
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from official.datasets import folders, images
from official.datasets.cropping import Encoded
from official.datasets.formats import coco, objects
from official.datasets.formats.objects import AnnotatedImages, DetectionSplits, Picture
from official.datasets.source import on_host
from official.errors import UserError

__all__ = ["ImageIndex", "annotation_files", "open_file", "open_splits"]

# The names of COCO's files for tasks other than detection begin like this.
_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "panoptic", "stuff", "labels_")
_SEARCH_DEPTH = 3  # Annotation files are looked for in the root and in two levels below it.
_MAX_FOLDERS_PER_LEVEL = 20  # A level with more folders holds images, not annotations.
_SNIFFED_BYTES = 64 * 1024
_COCO_KEY = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
# For each use, the splits that can serve it, best first. None is a path that names no split.
_SPLITS_FOR_USE: dict[str, tuple[str | None, ...]] = {
    "train": ("train", None),
    "eval": folders.EVAL_NAMES,
}


def open_splits(
    data_dir: str | Path | None,
    *,
    train_annotations: str | Path | None = None,
    eval_annotations: str | Path | None = None,
    eval_only: bool = False,
    with_masks: bool = False,
    skip_bad_files: bool = False,
) -> DetectionSplits:
    """Opens a COCO data set, given its folder, its annotation files, or both.

    Args:
        data_dir: The folder to search for annotation files and images, or one annotation file.
            If it is None, only the named files are read, and images are looked for around them.
        train_annotations: The file to train on, in place of one that the search finds.
        eval_annotations: The file to evaluate on, likewise.
        eval_only: Skips the training split if there is an evaluation split.
        with_masks: Keeps the segmentations, and requires one for each object but crowds.
        skip_bad_files: See `open_file`.

    Returns:
        The splits that exist, described by the folder that holds their images.

    Raises:
        UserError: A file is missing or cannot be used, or two files could be meant.
    """
    files: dict[str, Path] = {}
    if train_annotations:
        files["train"] = folders.existing(train_annotations, "--train_annotations")
    if eval_annotations:
        files["eval"] = folders.existing(eval_annotations, "--eval_annotations")

    if data_dir:
        root = folders.existing(data_dir)
        has_all_it_needs = eval_only and "eval" in files
        if not has_all_it_needs:
            files = annotation_files(root, named=files)
    elif files:
        root = files.get("train") or files["eval"]
    else:
        raise UserError("No COCO data is named. Give --data_dir or --train_annotations.")
    if eval_only and "eval" in files:
        files.pop("train", None)

    if root.is_file():
        root = _folder_around(root)
    index = ImageIndex(root)
    splits = {
        use: open_file(path, index, with_masks=with_masks, skip_bad_files=skip_bad_files)
        for use, path in files.items()
    }
    return DetectionSplits(str(root), train=splits.get("train"), eval=splits.get("eval"))


def open_file(
    path: Path, index: "ImageIndex", *, with_masks: bool = False, skip_bad_files: bool = False
) -> AnnotatedImages:
    """Reads one annotation file, finds and measures its images, and cleans its boxes.

    Args:
        path: The COCO file.
        index: The images that it may name.
        with_masks: Keeps the segmentations, and requires one for each object but crowds.
        skip_bad_files: Raises no error for an image that is missing, unreadable or not of its
            annotated size. Its example then fails when it is read, and the pipeline's screening
            for bad examples removes it.

    Returns:
        The split, in which each picture's `file_name` is the path of its image.
    """
    annotations = coco.read(path, with_masks)
    for picture in annotations.pictures:
        image_path = index.find(picture.file_name, path)
        if image_path is not None:
            picture.file_name = image_path
            try:
                picture.size = _checked_size(picture, path)
            except UserError:
                if not skip_bad_files:
                    raise
        elif skip_bad_files:
            # The name in the file might lead out of the data folder. No path below the JSON file
            # can exist, so this one is sure to fail, and still says which image is missing.
            flat_name = picture.file_name.replace("/", "|")
            picture.file_name = f"{path}/{flat_name}"
        else:
            raise UserError(f"{path} names {picture.file_name}, which is not in the data folder.")

    objects.clean_boxes(annotations)
    if with_masks:
        objects.check_segmentations(annotations)

    encoded_paths = [
        picture.file_name.encode(errors="surrogateescape") for picture in annotations.pictures
    ]
    image_paths = on_host(encoded_paths, tf.string)

    def load_image(picture_index: tf.Tensor) -> Encoded:
        image_path = tf.gather(image_paths, picture_index)
        return Encoded(tf.io.read_file(image_path), image_path)

    return AnnotatedImages(annotations, load_image)


def annotation_files(root: Path, named: Mapping[str, Path]) -> dict[str, Path]:
    """Chooses the annotation files to train and to evaluate on, by the words in their paths.

    Args:
        root: The folder to search, or a single annotation file.
        named: The files that are chosen already, under "train" or "eval".

    Returns:
        A file under "train", "eval" or both, in that order.

    Raises:
        UserError: There is no file, or two fit the same use equally well.
    """
    candidates_by_split = collections.defaultdict(list)
    for path in _find_coco_files(root):
        if path not in named.values():
            candidates_by_split[_split_of(path, root)].append(path)

    chosen = {}
    for use, splits in _SPLITS_FOR_USE.items():
        if use in named:
            chosen[use] = named[use]
            continue
        splits_with_files = [split for split in splits if split in candidates_by_split]
        if not splits_with_files:
            continue
        candidates = candidates_by_split[splits_with_files[0]]
        if len(candidates) > 1:
            raise UserError(
                f"Both {candidates[0]} and {candidates[1]} could be meant. "
                f"Name one with --{use}_annotations."
            )
        chosen[use] = candidates[0]

    if not chosen:
        raise UserError(
            f"{root} holds no COCO .json file. Check --data_dir, or give --train_annotations."
        )
    return chosen


class _Likeness(NamedTuple):
    """How well an image's path fits the name in an annotation file. Earlier fields count first."""

    shared_trailing_parts: int  # With the name: "a/b/c.jpg" and "x/b/c.jpg" share two.
    shared_words: int  # Between the image's folder and the path of the annotation file.
    same_spelling: bool  # Whether the path ends with the name, letter case included.


class ImageIndex:
    """The images below `root`, by base name: tools write paths that fit only their own machine."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._paths_by_name: dict[str, list[str]] = collections.defaultdict(list)
        self._split_by_folder: dict[str, str | None] = {}
        for path in folders.images_below(root):
            base_name = _path_parts(path)[-1]
            self._paths_by_name[base_name].append(path)
            folder = os.path.dirname(path)
            if folder not in self._split_by_folder:
                self._split_by_folder[folder] = _split_of(Path(folder), root)
        self._splits_with_images = set(self._split_by_folder.values())

    def find(self, file_name: str, annotations: Path) -> str | None:
        """Finds the image that an annotation file means.

        Args:
            file_name: The image's name or path, as the annotation file has it.
            annotations: The path of that file, which helps to choose among images of one name.

        Returns:
            The path of the image, or None if there is none.

        Raises:
            UserError: Two images fit equally well.
        """
        name_parts = _path_parts(file_name)
        if name_parts[-1] not in self._paths_by_name:
            # Some tools write a URL, with "%20" for a space.
            name_parts = _path_parts(urllib.parse.unquote(file_name))
        candidates = self._paths_by_name.get(name_parts[-1], [])

        split = _split_of(annotations, self._root)
        is_bare_name = len(name_parts) == 1
        if is_bare_name and split is not None and split in self._splits_with_images:
            # This split has images of its own, so one of this name in another is a different one.
            candidates = [path for path in candidates if self._may_belong_to(split, path)]

        if not candidates:
            return None
        if len(candidates) == 1:
            return candidates[0]

        def likeness(path: str) -> _Likeness:
            folder_words = _path_words(Path(path).parent, self._root)
            annotation_words = _path_words(annotations, self._root)
            return _Likeness(
                shared_trailing_parts=_count_shared_trailing(_path_parts(path), name_parts),
                shared_words=len(folder_words & annotation_words),
                same_spelling=path.endswith(file_name),
            )

        best, runner_up, *_ = sorted(candidates, key=likeness, reverse=True)
        if likeness(best) == likeness(runner_up):
            raise UserError(
                f"{file_name} in {annotations} could be {best} or {runner_up}. Rename one."
            )
        return best

    def _may_belong_to(self, split: str, image_path: str) -> bool:
        image_split = self._split_by_folder[os.path.dirname(image_path)]
        return image_split is None or image_split == split


def _folder_around(annotation_file: Path) -> Path:
    """Returns the folder in which to look for the images of a file that was named alone."""
    folder = annotation_file.parent
    if folder.name == "annotations":
        return folder.parent  # In COCO's own layout, the image folders are beside this one.
    return folder


def _checked_size(picture: Picture, annotation_file: Path) -> tuple[int, int]:
    """Returns the height and width of the image, which must be those that were annotated."""
    with images.opened(picture.file_name) as image:
        height, width = images.upright_size(image)
    if picture.size is not None and picture.size != (height, width):
        annotated_height, annotated_width = picture.size
        raise UserError(
            f"{picture.file_name} shows as {width} x {height}, but {annotation_file} has it as "
            f"{annotated_width} x {annotated_height}, so its boxes would miss. It was turned or "
            "resized after it was annotated."
        )
    return height, width


def _find_coco_files(root: Path) -> list[Path]:
    """Searches breadth first. A `root` that is a file is the only result."""
    if root.is_file():
        return [root]
    coco_files = []
    level = [root] if root.is_dir() else []
    for _ in range(_SEARCH_DEPTH):
        next_level = []
        for folder in level:
            coco_files += [path for path in folders.files_in(folder) if _may_be_coco(path)]
            next_level += folders.folders_in(folder)
        level = next_level[:_MAX_FOLDERS_PER_LEVEL]
    return coco_files


def _may_be_coco(path: Path) -> bool:
    """Looks for one of COCO's keys at the two ends of a file, which is too large to parse here."""
    if path.suffix.lower() != ".json" or path.name.lower().startswith(_OTHER_TASKS):
        return False
    with path.open("rb") as file:
        head = file.read(_SNIFFED_BYTES)
        file.seek(max(path.stat().st_size - _SNIFFED_BYTES, 0))
        tail = file.read()
    # Without their zero bytes, the keys read the same in UTF-16 as in UTF-8.
    ends = (head + tail).replace(b"\0", b"")
    if not ends.strip():
        return True  # An empty file may be a failed export, which the reader should report.
    return _COCO_KEY.search(ends) is not None


@functools.cache
def _split_of(path: Path, root: Path) -> str | None:
    """Returns "train", one of `folders.EVAL_NAMES`, or None if the path names no split."""
    words = _path_words(path, root)
    if words.intersection(folders.TRAIN_NAMES):
        return "train"
    for name in folders.EVAL_NAMES:
        if name in words:
            return name
    return None


def _path_words(path: Path, root: Path) -> set[str]:
    """Returns the words of a path below `root`: "instances_val2017.json" has "val" and "2017"."""
    relative_path = os.path.relpath(path, root).lower()
    words = set(re.findall(r"[a-z]+|\d+", relative_path))
    words.discard("images")  # Any folder may be called that, so it tells none from another.
    return words


def _path_parts(path: str) -> list[str]:
    """Splits a path from any operating system into its names, in lower case."""
    return re.split(r"[/\\]", folders.plain(path).lower())


def _count_shared_trailing(first: list[str], second: list[str]) -> int:
    count = 0
    for first_part, second_part in zip(reversed(first), reversed(second), strict=False):
        if first_part != second_part:
            break
        count += 1
    return count
