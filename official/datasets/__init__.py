"""The order of examples, the input pipeline, and readers that more than one model needs."""

import lazy_loader

# A model imports its names from here. `__init__.pyi` lists them, and each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
