"""The few layers that must know the batch, so that its split does not change their result."""

import lazy_loader

# A model imports its names from here. `__init__.pyi` lists them, and each loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
