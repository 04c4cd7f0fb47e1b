"""Pairs images with masks. Only VOC's and Oxford-IIIT Pet's lists gave splits."""

import os
from collections.abc import Sequence
from pathlib import Path

from official.datasets import folders, split_names, text
from official.datasets.formats import mask_layouts, page_pairs
from official.datasets.formats.class_list import ClassList
from official.datasets.formats.mask_pairs import Pair
from official.datasets.formats.page_pairs import PairedDataset
from official.datasets.listing import Listing
from official.errors import UserError

_LISTS = {
    "VOC": {
        "train": [
            f"ImageSets/Segmentation/{n}.txt" for n in (*split_names.TRAIN_NAMES, "trainval")
        ],
        "eval": [f"ImageSets/Segmentation/{name}.txt" for name in split_names.EVAL_NAMES],
    },
    "Oxford-IIIT Pet": {"train": ["annotations/trainval.txt"], "eval": ["annotations/test.txt"]},
}


def find(
    listing: Listing, images_dir: str | None, masks_dir: str | None, skip_bad_files: bool
) -> PairedDataset:
    layout = mask_layouts.recognise(listing).with_masks_in(masks_dir)
    matches = mask_layouts.find_matches(listing, layout, images_dir, masks_dir)
    if not matches:
        raise UserError(f"{listing.root} holds no images with masks.", advice="Check --data_dir.")
    by_use = split_names.by_use(matches)
    splits = {use: mask_layouts.pairs_of(of_use, layout) for use, of_use in by_use.items()}

    lists = _split_lists(listing, layout.name) if list(splits) == ["train"] else {}
    listed = {use: _listed_pairs(path, splits["train"]) for use, path in lists.items()}
    listed = {use: pairs for use, pairs in listed.items() if pairs}
    if len(listed) == 2 and lists["train"].stem == "trainval":
        held_out = set(listed["eval"])
        listed["train"] = [pair for pair in listed["train"] if pair not in held_out]
    is_test = split_names.has_only_test([lists["eval"].stem] if "eval" in listed else list(matches))
    splits = listed or splits

    used = {
        use: [[pair.image for pair in pairs], [path for pair in pairs for path in pair.masks]]
        for use, pairs in splits.items()
    }
    account = listing.account(layout.name, used, list(lists.values()))
    examples = {
        use: [each for pair in pairs for each in page_pairs.of_files(*pair, None, skip_bad_files)]
        for use, pairs in splits.items()
    }
    return PairedDataset(listing.root, examples, ClassList(), account, is_test)


def _split_lists(listing: Listing, layout_name: str) -> dict[str, Path]:
    texts = list(map(Path, listing.with_suffix(".txt")))
    found = {}
    for use, endings in _LISTS.get(layout_name, {}).items():
        fitting = (path for ending in endings for path in texts if path.match(ending))
        if path := next(fitting, None):
            found[use] = path
    return found


def _listed_pairs(list_file: Path, pairs: Sequence[Pair]) -> list[Pair]:
    """The pairs that a list names, in its order. Numbers may follow each name."""
    pairs_by_name: dict[str, list[Pair]] = {}
    for pair in pairs:
        parts = folders.plain(os.path.splitext(pair.image)[0]).lower().split(os.sep)
        for start in range(len(parts)):
            pairs_by_name.setdefault("/".join(parts[start:]), []).append(pair)

    listed = []
    for line in text.read_lines(list_file):
        name = folders.plain(line).lower()
        named = pairs_by_name.get(name) or pairs_by_name.get(name.split()[0], [])
        if not named and not line.startswith("#"):
            raise UserError(f"{list_file} names {line}, which has no mask.")
        listed += sorted(named, key=lambda pair: len(pair.image))[:1]
    return listed
