"""Fetches a file once, checked, however many workers ask for it at the same time."""

import hashlib
import http.client
import logging
import shutil
import urllib.request
from collections.abc import Sequence
from pathlib import Path

import filelock

from official import files
from official.errors import UserError

__all__ = ["fetch"]

log = logging.getLogger(__name__)


def fetch(mirrors: Sequence[str], name: str, sha256: str, folder: Path) -> None:
    """Downloads a file from the first mirror that has it whole, unless it is there already.

    Args:
        mirrors: The URLs of folders that hold it.
        name: The file's name, there and here.
        sha256: Its checksum, in hexadecimal.
        folder: Where it goes.
    """
    path = folder / name
    with files.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".download.lock")
        lock.acquire()
    try:
        if not path.exists():
            _download([f"{mirror.rstrip('/')}/{name}" for mirror in mirrors], sha256, path)
        elif _sha256(path) != sha256:
            raise UserError(
                f"{path} is another file of that name.", advice="Move it, or download elsewhere."
            )
    finally:
        lock.release()


def _download(urls: Sequence[str], sha256: str, path: Path) -> None:
    faults = []
    with files.replacing(path) as partial:
        for url in urls:
            log.info(f"Downloading {url}")
            try:
                with urllib.request.urlopen(url, timeout=60) as reply, partial.open("wb") as file:
                    shutil.copyfileobj(reply, file)
            except (OSError, ValueError, http.client.HTTPException) as error:
                faults.append(f"{url}: {error}")
                continue
            if _sha256(partial) == sha256:
                return
            faults.append(f"{url}: wrong checksum")
        raise UserError(
            f"Could not download {path.name} ({'; '.join(faults)}).", advice="Try another mirror."
        )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
