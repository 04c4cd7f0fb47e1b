"""Reads lists that name an image and its mask on each line: "images/1.jpg masks/1.png"."""

import itertools
from collections.abc import Sequence

from official.datasets import split_names
from official.datasets.formats import mask_pairs, name_lists
from official.datasets.formats.image_index import ImageIndex
from official.datasets.formats.image_records import Reading, Record
from official.datasets.listing import Listing
from official.errors import UserError


def read(listing: Listing) -> Reading[Sequence[str]] | None:
    """A record's annotation is the path of its mask. `split_lists` takes the splits from here."""
    paths = _lists(listing)
    if not paths:
        return None
    index = ImageIndex(listing, listing.with_suffix(*mask_pairs.SUFFIXES))
    mask_by_image: dict[str, str] = {}
    used = []
    for path in paths:
        lines = name_lists.read(path, index.has)
        if any(line.rest.lower().endswith(mask_pairs.SUFFIXES) for line in lines):
            _add_pairs(path, lines, index.unclaimed(), mask_by_image)
            used.append(path)
    if not used:
        return None
    records = [
        Record[Sequence[str]](image, [mask], [mask])
        for image, mask in sorted(mask_by_image.items())
    ]
    without_split = list(itertools.filterfalse(name_lists.split_listed_by, used))
    return Reading("lists of pairs", records, other_files=without_split, has_file_per_image=True)


def are_all_for_evaluation(listing: Listing) -> bool:
    """Whether the pairs to train on have to be found in the folders."""
    splits = set(filter(None, map(name_lists.split_listed_by, _lists(listing))))
    return bool(splits) and splits <= set(split_names.EVAL_NAMES)


def _lists(listing: Listing) -> list[str]:
    return list(filter(name_lists.is_named_like_a_list, listing.with_suffix(*name_lists.SUFFIXES)))


def _add_pairs(
    path: str, lines: Sequence[name_lists.Line], index: ImageIndex, mask_by_image: dict[str, str]
) -> None:
    images = index.find([line.name for line in lines], path)
    masks = index.find([line.rest for line in lines], path)
    for line, image, mask in zip(lines, images, masks, strict=True):
        if image is None or mask is None or image == mask:
            missing = line.name if image is None else line.rest or "no mask"
            raise UserError(
                f"Line {line.number} of {path} names {missing}, which is not in the data folder.",
                advice="Add it, or drop the line.",
            )
        if mask_by_image.setdefault(image, mask) != mask:
            raise UserError(
                f"Line {line.number} of {path} gives {image} the mask {mask}, but it already has "
                f"{mask_by_image[image]}.",
                advice="Keep one, or set a list aside with --ignore_files.",
            )
