"""Handwriting: 5,000 embedded MNIST digits, whose credit is in `embedded/`, or the user's own."""

from pathlib import Path

from official import files
from official.datasets import folders
from official.datasets.formats import idx
from official.datasets.listing import Account, Listing
from official.errors import UserError

__all__ = ["DESCRIPTION", "read_folder", "read_splits"]

DESCRIPTION = "the embedded digits (5,000 from MNIST)"  # What messages call them.


def read_splits() -> dict[str, idx.Labelled]:
    """Returns 400 digits of each class as "train", and 100 others as "eval"."""
    return idx.read_splits(Path(__file__).with_name("embedded") / "digits.npz")


def read_folder(folder: Path) -> tuple[dict[str, idx.Labelled], Account | None]:
    """Returns the splits of IDX files or of mnist.npz, and what became of the folder's files."""
    splits = idx.read_splits(folders.existing(folder))
    if not splits:
        raise UserError(
            f"{folder} has neither IDX files, such as train-images-idx3-ubyte.gz, nor mnist.npz.",
            advice="Check --data_dir, or fetch MNIST with --download.",
        )
    used = {name: [split.files] for name, split in splits.items()}
    return splits, Listing(folder).account("IDX", used) if files.is_dir(folder) else None
