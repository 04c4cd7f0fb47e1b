"""The one way from the records of any format to the splits of a data set.

records -> splits, by their paths and by lists -> checks -> an account of every file
"""

import collections
import dataclasses
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Generic

from official.datasets import split_names
from official.datasets.formats import accounting, name_lists, split_lists
from official.datasets.formats.image_records import A, Reading, Record
from official.datasets.listing import Account, Listing
from official.errors import UserError

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Assembled(Generic[A]):
    """A data set whose images have not been opened yet."""

    splits: dict[str, list[Record[A]]]  # "train", "eval" or both. Without splits, all is "train".
    eval_is_test: bool
    account: Account


def assemble(
    listing: Listing,
    reading: Reading[A],
    *,
    how_to_use: str,
    eval_only: bool = False,
    skip_bad_files: bool = False,
    searches: bool = True,
) -> Assembled[A]:
    """Splits and checks the records. Those of each split keep their order.

    Args:
        listing: The data folder.
        reading: What a format has found there.
        how_to_use: The advice for a file that speaks of the images and was not read.
        eval_only: Leaves out the training split, if there is one to evaluate on.
        skip_bad_files: Keeps the records whose image is missing. They are an error otherwise.
        searches: If False, the user has named the files to read, and no others count.
    """
    lists = split_lists.find(listing, reading) if searches else split_lists.NONE
    records = reading.records
    if not reading.states_all_splits:
        records = _by_paths(listing, reading, has_lists=bool(lists.lists))
    by_split = collections.defaultdict(list)
    for record in lists.apply(records, skip_bad_files):
        by_split[record.split].append(record)
    splits = split_names.needed(split_names.by_use(by_split), eval_only)

    for of_split in splits.values():
        _check_one_record_an_image(of_split)
        if not skip_bad_files:
            _check_images_exist(of_split)

    used = {use: [[r.image for r in each], files_of(each)] for use, each in splits.items()}
    account = listing.account(reading.format, used, [*reading.other_files, *lists.files])
    if searches:
        split_lists.check_column(listing, [*files_of(records), *lists.files])
        # Beside a training split, records of no split are left out although nothing says so.
        unplaced = by_split.get(None, []) if "train" in by_split else []
        understood = set(files_of(records)) - set(files_of(unplaced))
        set_aside = {*understood, *reading.passed_over, *lists.passed_over} - set(lists.in_doubt)
        accounting.check(account, set_aside, _splits_not_needed(by_split, eval_only), how_to_use)
    return Assembled(splits, split_names.has_only_test(by_split), account)


def files_of(records: Sequence[Record[A]]) -> list[str]:
    return list(dict.fromkeys(path for record in records for path in record.files))


def describe_missing(records: Sequence[Record[A]]) -> str:
    """It is empty if all images exist."""
    missing = [record for record in records if record.is_missing]
    if not missing:
        return ""
    first = missing[0]
    place = f"Line {first.line} of {first.files[0]}" if first.line else first.files[0]
    return (
        f"{place} names {first.image}, which is not in the data folder "
        f"({len(missing):,} missing in all)."
    )


def _by_paths(listing: Listing, reading: Reading[A], has_lists: bool) -> Sequence[Record[A]]:
    """Gives a record that states no split the one that its paths name."""
    records = reading.records
    of_path = functools.cache(listing.split_of)

    def place_of(record: Record[A]) -> str:
        file = record.files[0]
        return (os.path.dirname(file) or ".") if reading.has_file_per_image else file

    @functools.cache
    def inside(file: str) -> str:
        """Of a file outside the data folder, only its own name counts."""
        is_outside = listing.relative(file).startswith(os.pardir + os.sep)
        return str(listing.root / os.path.basename(file)) if is_outside else file

    @functools.cache
    def split_of(file: str, image_folder: str) -> str | None:
        """The file comes first, but for a folder around both: val.json may name train/1.jpg."""
        file = inside(file)
        around_both = os.path.commonpath([listing.relative(file), listing.relative(image_folder)])
        own_part = listing.relative(file).removeprefix(around_both)
        return of_path(listing.root / own_part.lstrip(os.sep)) or of_path(image_folder)

    splits = [record.split or split_of(place_of(record), _folder_of(record)) for record in records]
    is_any_stated = any(record.split or of_path(inside(place_of(record))) for record in records)
    if not (is_any_stated or _do_folders_divide(listing, records, splits, has_lists)):
        return records

    # Where one file names images in val/ and others in no such folder, those are for training.
    pairs = list(zip(records, splits, strict=True))
    dividing_files = {record.files[0] for record, split in pairs if split}
    return [
        dataclasses.replace(record, split=split or "train")
        if record.files[0] in dividing_files
        else record
        for record, split in pairs
    ]


def _do_folders_divide(
    listing: Listing, records: Sequence[Record[A]], splits: Sequence[str | None], has_lists: bool
) -> bool:
    """Beside kitchen/ and garden/, val/ is a split, but crash_test_dummies/ is a third subject.

    cats_val/ is a split beside cats/. final_val/ could be either, unless lists give the splits.
    """
    if len(set(splits)) < 2:
        return False
    if len(set(splits) - {None}) > 1:
        return True
    named = {_folder_of(record) for record, split in zip(records, splits, strict=True) if split}
    names = {name for folder in named for name in listing.relative(folder).split(os.sep)}
    if any(map(name_lists.split_listed_by, names)):
        return True
    others = {_folder_of(record) for record in records} - named
    other_words = {tuple(split_names.words(listing.relative(folder))) for folder in others}
    for folder in named:
        words = split_names.words(listing.relative(folder))
        if tuple(word for word in words if not split_names.split_named(word)) in other_words:
            return True
    for name in sorted(names) if not has_lists else ():
        words = list(filter(str.isalpha, split_names.words(name)))
        if any(map(split_names.split_named, words[:1] + words[-1:])):
            raise UserError(
                f"The folder {name} in {listing.root} could be a split, or one like the others.",
                advice=f"Call it {split_names.split_named(name)}, or rename it without that word.",
            )
    log.warning(
        f"{min(named)} is read as a folder like the others. If it is a split, call it train, val "
        "or test."
    )
    return False


def _folder_of(record: Record[A]) -> str:
    return os.path.dirname(record.files[0] if record.is_missing else record.image) or "."


def _splits_not_needed(by_split: Mapping[str | None, object], eval_only: bool) -> set[str]:
    evaluated = next((name for name in split_names.EVAL_NAMES if name in by_split), None)
    if evaluated is None:
        return set()
    less_preferred = set(split_names.EVAL_NAMES[split_names.EVAL_NAMES.index(evaluated) + 1 :])
    return less_preferred | {"train"} if eval_only else less_preferred


def _check_one_record_an_image(records: Sequence[Record[A]]) -> None:
    """Each of two records would contradict the other, or teach that its objects are background."""
    first_of_image: dict[str, Record[A]] = {}
    for record in records:
        first = first_of_image.setdefault(record.image, record)
        if first is record or record.is_missing:
            continue
        if first.files == record.files:
            raise UserError(
                f"{record.files[0]} has two entries for {record.image}.",
                advice="Merge them, or give each its own image.",
            )
        raise UserError(
            f"Both {first.files[0]} and {record.files[0]} annotate {record.image}.",
            advice="Set one aside with --ignore_files.",
        )


def _check_images_exist(records: Sequence[Record[A]]) -> None:
    if fault := describe_missing(records):
        raise UserError(fault, advice="Add it, or give --skip_bad_files.")
