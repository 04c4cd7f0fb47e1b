"""How a field of a settings class is declared as a flag."""

import dataclasses
import enum
from typing import Any, TypeVar

T = TypeVar("T")

_INT_LIMIT, _FLOAT_LIMIT = 2**63, 3.4e38  # Those of int64 and float32.


class OnResume(enum.Enum):
    """What becomes of a setting when a command names an existing run."""

    KEPT = enum.auto()  # It is read from the run, and a flag may change it.
    FIXED = enum.auto()  # It is read from the run, and a flag that changes it is refused.
    FORGOTTEN = enum.auto()  # It belongs to one command.


@dataclasses.dataclass(frozen=True)
class About:
    """What a flag is besides its type and default."""

    help: str
    on_resume: OnResume
    short: str | None = None
    is_path: bool = False  # It is stored as an absolute path, and may differ from host to host.
    everyday: bool = False  # `--help` lists it first.
    least: float | None = None
    below: float | None = None
    decides_scores: bool = False  # If it changes on resuming, the best checkpoint is chosen anew.

    def unmet_demand(self, value: Any, may_be_infinite: bool = False) -> str | None:
        """What a number, or each in a tuple, should be and is not."""
        for number in value if isinstance(value, tuple | list) else [value]:
            if not isinstance(number, int | float):
                continue
            if self.least is not None and not number >= self.least:
                return f"at least {self.least:g}"
            if self.below is not None and not number < self.below:
                return f"below {self.below}"
            limit = _INT_LIMIT if isinstance(number, int) else _FLOAT_LIMIT
            if not (abs(number) < limit or may_be_infinite):
                return f"finite, and below {limit:g} in size"
        return None


def flag(default: T, help: str, **about: Any) -> T:
    """A setting that a run remembers, and that may change when it resumes.

    Args:
        default: Its value where neither a flag, the run nor `recipe_for` gives one.
        help: What `--help` says of it.
        **about: Any of `least` and `below`, the bounds of a number; `short`, a second name;
            `everyday`, to have `--help` list it first;
            `is_path`, for a path, which is stored as an absolute one and may differ by host; and
            `decides_scores`, if evaluations before and after a change cannot be compared.
    """
    return _field(default, About(help, OnResume.KEPT, **about))


def fixed_flag(default: T, help: str, **about: Any) -> T:
    """A setting that a run keeps for life, such as the size of its model.

    Args:
        default: Its value where neither a flag, the run nor `recipe_for` gives one.
        help: What `--help` says of it.
        **about: As for `flag`.
    """
    return _field(default, About(help, OnResume.FIXED, **about))


def command_flag(default: T, help: str, **about: Any) -> T:
    """A setting of one command, which the run does not remember.

    Args:
        default: Its value where neither a flag nor `recipe_for` gives one.
        help: What `--help` says of it.
        **about: As for `flag`.
    """
    return _field(default, About(help, OnResume.FORGOTTEN, **about))


def _field(default: T, about: About) -> T:
    return dataclasses.field(default=default, metadata={"about": about})
