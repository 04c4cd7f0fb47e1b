"""Keeps the names of earlier releases working. Nothing here is needed to read the rest.

Importing this package adds a finder to Python's import system, which does three things:

- A module in `MOVED` can still be imported by its old path.
- A module that has an adapter in `v0_2/` gets from it the names that it no longer has. If the
  module itself is gone, the adapter stands for it.
- Importing a model's layers also registers the names that they had in `.keras` files.

An adapter is imported only once one of its names is asked for.
"""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from official.compat import v0_2

MOVED = {
    "official.datasets.idx": "official.datasets.formats.idx",
    "official.datasets.records": "official.datasets.formats.records",
    "official.detr.coco": "official.datasets.formats.coco",
    "official.detr.locate": "official.compat.first_readers.locate",
    "official.resnet.cifar": "official.datasets.formats.cifar",
    "official.training.checkpoints": "official.outputs.checkpoints",
    "official.training.flags": "official.command.flags",
    "official.training.tuning": "official.command.tuning",
    "official.training.worker": "official.command.worker",
    "official.unet.pairs": "official.compat.first_readers.pairs",
    "official.unet.pictures": "official.compat.first_readers.pictures",
}


def _adapters() -> dict[str, str]:
    """Returns, for each module of today or of 0.2.0 that has an adapter, the adapter's name."""
    adapters = {}
    for file in pkgutil.iter_modules(v0_2.__path__):
        package, _, module = file.name.partition("_")
        old_name = f"official.{package}.{module}"
        adapters[MOVED.get(old_name, old_name)] = f"{v0_2.__name__}.{file.name}"
    return adapters


_ADAPTERS = _adapters()
_WITH_KERAS_LAYERS = ("official.resnet.model", "official.unet.model")


class _Alias(Loader):
    """Makes a name stand for another module."""

    def __init__(self, target: str) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._target)


class _WithOldNames(SourceFileLoader):
    """Loads a module, and sends requests for names that it lacks on to its adapter."""

    def exec_module(self, module: ModuleType) -> None:
        def old_name(name: str) -> Any:
            if not name.startswith("_"):
                adapter = importlib.import_module(_ADAPTERS[module.__name__])
                if name in getattr(adapter, "__all__", ()):
                    return getattr(adapter, name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        super().exec_module(module)
        if module.__name__ in _ADAPTERS:
            vars(module)["__getattr__"] = old_name
        if module.__name__ in _WITH_KERAS_LAYERS:
            importlib.import_module("official.compat.keras_names").register()


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (name in MOVED or name in _ADAPTERS or name in _WITH_KERAS_LAYERS):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:
            return ModuleSpec(name, _Alias(MOVED.get(name) or _ADAPTERS[name]))
        spec.loader = _WithOldNames(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
