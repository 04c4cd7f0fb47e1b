"""Makes absl flags from a settings class. They are local, so no import defines a global flag."""

import os
import re
import types
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from absl import flags

from official import files
from official.datasets import text
from official.errors import UserError
from official.settings.flag_set import FlagSet

_DEFINERS: dict[type, Any] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}
_PLACES = ("model_dir", "export_dir", "output_dir", "inputs")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
_FLAG_FILE = re.compile(r"--?flagfile(?:=(.*))?")
_FLAG_AND_VALUE = re.compile(r"^(-[-\w]+)\s+=?\s*")
_MOST_FLAG_FILE_BYTES = 1 << 20


def parse(settings: type[FlagSet], arguments: Sequence[str]) -> dict[str, Any]:
    """Returns the settings that `arguments` give, and no others."""
    values = flags.FlagValues()
    kinds = {name: kind_of(settings, name) for name in settings.about()}
    for name, about in settings.about().items():
        kind, choices = kinds[name]
        # A choice is parsed as text, and a tuple as a list of texts. `_convert` does the rest.
        define = flags.DEFINE_string if choices else _DEFINERS.get(kind, flags.DEFINE_list)
        define(name, None, about.help, flag_values=values, short_name=about.short)
    try:
        _, *left_over = values(["", *_with_flag_files(arguments)])
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip('.')}.", advice="See --help.") from None
    if left_over:
        raise UserError(
            f"{left_over[0]!r} belongs to no flag. Switches are written --name or --noname."
        )
    given = {
        name: _word(settings, name, values[name].value)
        or _convert(name, values[name].value, *kinds[name])
        for name in kinds
        if values[name].present
    }
    for name, value in given.items():
        is_place = name in _PLACES or settings.about()[name].is_path
        if is_place or name == "pretrained":
            _check_place(name, str(value))
    return given


def _check_place(name: str, value: str) -> None:
    if re.match(r"[^/]*//[^/]*@", value):  # The value is not repeated, since it holds a secret.
        raise UserError(
            f"--{name} has credentials in its URL, which the run would store.",
            advice="Give them in the provider's own variables.",
        )
    if _URL.match(value) and not files.in_bucket(value):
        raise UserError(f"--{name} is {value}, but must be a path, or begin with s3:// or gs://.")


def _with_flag_files(arguments: Sequence[str], within: Sequence[Path] = ()) -> Iterator[str]:
    """Puts its lines in place of each --flagfile. absl would refuse a BOM, and `--name value`."""
    remaining = iter(arguments)
    for argument in remaining:
        match = _FLAG_FILE.fullmatch(argument)
        if not match:
            yield argument
            continue
        name = match[1] or next(remaining, None)
        if not name:
            raise UserError("--flagfile needs the name of a file.", advice="See --help.")
        path = Path(os.path.expanduser(name))
        if path in within:
            raise UserError(f"{name} includes itself by --flagfile.", advice="Remove that line.")
        lines = map(str.strip, text.read_text(path, _MOST_FLAG_FILE_BYTES).splitlines())
        flag_lines = [line for line in lines if line and not line.startswith(("#", "//"))]
        joined = [_FLAG_AND_VALUE.sub(r"\1=", line) for line in flag_lines]
        yield from _with_flag_files(joined, [*within, path])


def show(value: Any) -> str:
    """Writes a value as the command line takes it."""
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def kind_of(settings: type[FlagSet], name: str) -> tuple[Any, tuple[Any, ...]]:
    """The type of a field without its `None`, and its choices if it is a `Literal`."""
    kind = typing.get_type_hints(settings)[name]
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        kind = next(part for part in typing.get_args(kind) if part is not type(None))
    if typing.get_origin(kind) is Literal:
        return type(typing.get_args(kind)[0]), typing.get_args(kind)
    return kind, ()


def _word(settings: type[FlagSet], name: str, value: Any) -> str | None:
    """The word that was given for a field such as `tuple[float, ...] | Literal["auto"]`."""
    parts = typing.get_args(typing.get_type_hints(settings)[name])
    literals = [part for part in parts if typing.get_origin(part) is Literal]
    words = [word for literal in literals for word in typing.get_args(literal)]
    return next((word for word in words if value == [word]), None)


def _convert(name: str, value: Any, kind: Any, choices: tuple[Any, ...]) -> Any:
    if choices:
        for choice in choices:
            if str(choice).lower() == value.lower():
                return choice
        raise UserError(
            f"--{name} is {value!r}.", advice=f"Use one of: {', '.join(map(str, choices))}."
        )
    if kind in _DEFINERS:
        return value
    item = typing.get_args(kind)[0]
    try:
        return tuple(item(part) for part in value)
    except ValueError:
        raise UserError(f"--{name} takes {item.__name__} values with commas between.") from None
