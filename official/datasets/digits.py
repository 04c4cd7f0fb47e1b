"""The embedded handwriting: 5,000 MNIST digits. `embedded/README.md` has their credit."""

from pathlib import Path

from official.datasets.formats import idx

__all__ = ["DESCRIPTION", "read_splits"]

DESCRIPTION = "the embedded digits (5,000 from MNIST)"  # What messages call them.


def read_splits() -> dict[str, idx.Labelled]:
    """Returns 400 digits of each class as "train", and 100 others as "eval"."""
    return idx.read_splits(Path(__file__).with_name("embedded") / "digits.npz")
