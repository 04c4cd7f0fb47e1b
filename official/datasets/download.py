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

__all__ = ["MNIST_MIRRORS", "fetch", "fetch_mnist", "mnist_folder"]

log = logging.getLogger(__name__)

# Where `fetch_mnist` looks by default.
MNIST_MIRRORS = (
    "https://storage.googleapis.com/cvdf-datasets/mnist",
    "https://ossci-datasets.s3.amazonaws.com/mnist",
)
MNIST_SHA256 = {
    "train-images-idx3-ubyte.gz": (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
    ),
    "train-labels-idx1-ubyte.gz": (
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
    ),
    "t10k-images-idx3-ubyte.gz": (
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
    ),
    "t10k-labels-idx1-ubyte.gz": (
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
    ),
}


def fetch_mnist(mirrors: Sequence[str], folder: Path) -> None:
    """Fetches MNIST's four IDX files."""
    for name, sha256 in MNIST_SHA256.items():
        fetch(mirrors, name, sha256, folder)


def mnist_folder() -> Path:
    """Where MNIST is kept unless the user names a folder."""
    return files.cache_folder() / "mnist"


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
