"""Readers of file formats, for any task. They know no model and no settings."""

import lazy_loader

# A model imports its names from here. `__init__.pyi` lists them, and each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
