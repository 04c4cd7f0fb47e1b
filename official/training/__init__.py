"""What a model imports: the task contract, the shared flags, and helpers for images."""

from pathlib import Path

import lazy_loader

from official.utils import misc

# Beside an editable install of ours, that package is the one of tf-models-official.
if (_ours := str(Path(__file__).parents[1] / "utils" / "misc")) not in misc.__path__:
    misc.__path__.append(_ours)

# A model imports its names from here. `__init__.pyi` lists them, and each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
