"""The one way to users' files and to a run's, whether they are on disk or in a bucket.

A path in a bucket is a URL such as s3://name/key, or the `Path` of one.
"""

import os
from pathlib import Path

from official.files.buckets.client import locate
from official.files.disk import EARLIER as EARLIER
from official.files.disk import PARTIAL as PARTIAL
from official.files.disk import TEMPORARY as TEMPORARY
from official.files.disk import WriteError as WriteError
from official.files.disk import leads_out as leads_out
from official.files.disk import remove_partials as remove_partials
from official.files.disk import temporary_folder as temporary_folder
from official.files.disk import time_stamp as time_stamp
from official.files.disk import writing as writing
from official.files.reading import Entry as Entry
from official.files.reading import checksum as checksum
from official.files.reading import exists as exists
from official.files.reading import files_below as files_below
from official.files.reading import forget_listings as forget_listings
from official.files.reading import in_bucket as in_bucket
from official.files.reading import is_dir as is_dir
from official.files.reading import is_file as is_file
from official.files.reading import list_once as list_once
from official.files.reading import listing_for_others as listing_for_others
from official.files.reading import open_bytes as open_bytes
from official.files.reading import raise_if_a_read_has_failed as raise_if_a_read_has_failed
from official.files.reading import read_ahead as read_ahead
from official.files.reading import read_bytes as read_bytes
from official.files.reading import reads_to_overlap as reads_to_overlap
from official.files.reading import scan as scan
from official.files.reading import size as size
from official.files.reading import stamp as stamp
from official.files.reading import take_listing as take_listing
from official.files.saving import append_bytes as append_bytes
from official.files.saving import append_json as append_json
from official.files.saving import as_json as as_json
from official.files.saving import finish_uploads as finish_uploads
from official.files.saving import locked as locked
from official.files.saving import publish_json as publish_json
from official.files.saving import publishing as publishing
from official.files.saving import remove as remove
from official.files.saving import rename as rename
from official.files.saving import replacing as replacing
from official.files.saving import replacing_folder as replacing_folder
from official.files.saving import write_bytes as write_bytes
from official.files.saving import write_json as write_json

__all__ = ["cache_folder", "open_bytes", "read_bytes"]


def cache_folder() -> Path:
    """Where downloads and indexes are kept between runs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samestep"


def absolute(path: str | Path) -> str:
    """The name of a path that holds in any working directory."""
    return str(locate(path)) if in_bucket(path) else os.path.abspath(path)


def as_given(path: str | Path) -> str:
    """For what is stored or returned: a path as it is, and a URL with both of its slashes."""
    return absolute(path) if in_bucket(path) else str(path)
