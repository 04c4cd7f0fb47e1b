"""The task contract, and how a task is trained and evaluated."""

from pathlib import Path

from official.utils import misc

# Beside an editable install of ours, that package is the one of tf-models-official.
if (_ours := str(Path(__file__).parents[1] / "utils" / "misc")) not in misc.__path__:
    misc.__path__.append(_ours)
