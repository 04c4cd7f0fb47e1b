"""The base of a dataclass whose fields are flags."""

import dataclasses
from typing import Any, Self

from official.errors import UserError
from official.settings import inheritance
from official.settings.flag_fields import About, OnResume


class FlagSet:
    """Makes each subclass a frozen dataclass, and knows what its fields are about."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for base in cls.__bases__:
            if issubclass(base, FlagSet):
                inheritance.ensure_dataclass(base)
        inheritance.declare_defaults(cls)

    def __new__(cls, *_: Any, **__: Any) -> Self:
        inheritance.ensure_dataclass(cls)  # Only now is it known that no decorator will.
        return super().__new__(cls)

    @classmethod
    def about(cls) -> dict[str, About]:
        """Describes every field, also one whose default a subclass has replaced."""
        inheritance.ensure_dataclass(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        abouts = {field.name: About("", OnResume.KEPT) for field in fields}
        for base in reversed(cls.__mro__):
            for field in vars(base).get("__dataclass_fields__", {}).values():
                if "about" in field.metadata:
                    abouts[field.name] = field.metadata["about"]
        return abouts

    def check(self) -> None:
        """Refuses values out of range. A subclass adds the flags that cannot work together."""
        for name, about in self.about().items():
            value = getattr(self, name)
            is_default = value == getattr(type(self), name, None)
            if demand := about.unmet_demand(value, may_be_infinite=is_default):
                raise UserError(f"--{name} is {value}, but must be {demand}.")
