"""Makes a default that is written in a settings class count, however it is written.

A dataclass takes only annotated attributes of decorated classes for fields. Left at that,
`learning_rate = 0.5` in a subclass would be ignored without a word.
"""

import dataclasses
import inspect
import typing
from typing import Any


def declare_defaults(settings_class: type) -> None:
    """Annotates each inherited field whose default `dataclass` would take from the wrong class.

    That is a field which the class sets without an annotation, which a plain mixin sets, or which
    a later base sets while an earlier one only inherits it.
    """
    annotations = inspect.get_annotations(settings_class)
    for name, (owner, field) in _inherited_fields(settings_class).items():
        default = getattr(settings_class, name, field.default)
        if name not in annotations and default is not field.default:
            annotations[name] = typing.get_type_hints(owner)[name]
    settings_class.__annotations__ = annotations


def ensure_dataclass(settings_class: type) -> None:
    """Applies `@dataclass` to a class that declares flags or defaults without it."""
    if "__dataclass_fields__" in vars(settings_class):
        return
    inherited = _inherited_fields(settings_class)
    flags = {
        name: annotation
        for name, annotation in inspect.get_annotations(settings_class).items()
        if name in inherited or isinstance(vars(settings_class).get(name), dataclasses.Field)
    }
    if flags or any(isinstance(v, dataclasses.Field) for v in vars(settings_class).values()):
        settings_class.__annotations__ = flags  # Any other attribute stays a constant.
        dataclasses.dataclass(frozen=True, kw_only=True)(settings_class)


def _inherited_fields(settings_class: type) -> dict[str, tuple[type, dataclasses.Field[Any]]]:
    """The fields as `dataclass` would inherit them, each with the base that it comes from."""
    return {
        field.name: (base, field)
        for base in reversed(settings_class.__mro__[1:])
        if dataclasses.is_dataclass(base)
        for field in dataclasses.fields(base)
    }
