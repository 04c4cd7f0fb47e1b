"""Puts off imports that Keras makes for its plots, audio files and scikit-learn wrappers.

They take a third of the time in which TensorFlow loads, in every worker.
"""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_RARELY_USED = (
    "keras.wrappers",
    "matplotlib",
    "matplotlib.patches",
    "matplotlib.pyplot",
    "scipy.signal",
)


class _StandIn(ModuleType):
    """Imports the module of its name when one of that module's attributes is first asked for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Python and `inspect` ask every module for such names.
            raise AttributeError(name)
        return getattr(self._real(), name)

    def __dir__(self) -> list[str]:
        return dir(self._real())

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def _real(self) -> ModuleType:
        self.withdraw()
        return importlib.import_module(self.__name__)


@contextlib.contextmanager
def putting_off() -> Iterator[None]:
    """Whoever imports one of those modules meanwhile gets a stand-in. Later imports are real."""
    stand_ins = {name: _StandIn(name) for name in _RARELY_USED if name not in sys.modules}
    for name, stand_in in stand_ins.items():
        package, _, module = name.rpartition(".")
        if package in stand_ins:
            setattr(stand_ins[package], module, stand_in)
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for stand_in in stand_ins.values():
            stand_in.withdraw()
