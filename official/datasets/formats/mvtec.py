"""Reads the layout of MVTec AD, and of the many data sets of defects that copy it.

train/good/000.png, test/good/000.png       They have no defect, and no mask.
test/crack/000.png                          Its mask is ground_truth/crack/000_mask.png.

Those splits are for methods that learn without seeing a defect. A U-Net must see some, so all
images form one set, of which a part is held out.
"""

import os
import re
from collections.abc import Sequence

from official.datasets import folders
from official.datasets.formats.image_records import Reading, Record
from official.datasets.listing import Listing
from official.errors import UserError

FORMAT = "MVTec AD"
FOLDERS = ("test", "ground_truth")  # As --images_dir and --masks_dir.

_FILE = re.compile(
    r"(?P<product>(.*/)?)(?P<role>train|test|ground_truth)/(?P<kind>[^/]+)/"
    r"(?P<stem>[^/]+?)(_mask)?\.\w+"
)
_GOOD = "good"


def read(listing: Listing) -> Reading[Sequence[str]] | None:
    """A record's annotation is the path of its mask, if it has one."""
    paths = listing.with_suffix(*folders.IMAGE_SUFFIXES)
    parsed = {path: parts for path in paths if (parts := _FILE.fullmatch(listing.relative(path)))}
    mask_by_key = {
        parts.group("product", "kind", "stem"): path
        for path, parts in parsed.items()
        if parts["role"] == "ground_truth"
    }
    if not (mask_by_key and any(parts["kind"] == _GOOD for parts in parsed.values())):
        return None

    records = []
    for path, parts in parsed.items():
        if parts["role"] == "ground_truth":
            continue
        is_tested = parts["role"] == "test"
        mask = mask_by_key.pop(parts.group("product", "kind", "stem"), None) if is_tested else None
        if mask is None and parts["kind"] != _GOOD:
            folder = os.path.join(parts["product"], "ground_truth", parts["kind"])
            raise UserError(
                f"{path} has no mask in {folder}.", advice="Add it, or remove the image."
            )
        masks = [mask] if mask else []
        records.append(Record[Sequence[str]](path, masks, masks))
    if mask_by_key:
        raise UserError(
            f"{min(mask_by_key.values())} has no image in test/.", advice="Add or remove it."
        )
    return Reading(FORMAT, records, states_all_splits=True)
