"""The text of `--help`."""

import dataclasses
import shutil
import textwrap

from official.settings import flags, inheritance
from official.settings.flag_set import FlagSet

HELP_FLAGS = frozenset({"-h", "-help", "--help", "--helpfull", "--helpshort"})


def text(settings: type[FlagSet], program: str) -> str:
    """Lists the everyday flags, and then the others in their `groups`."""
    abouts = settings.about()
    everyday = [name for name in abouts if abouts[name].everyday]
    sections = {"Everyday flags": everyday}
    for title, names in groups(settings).items():
        sections[title] = [name for name in names if name not in everyday]

    lines = [f"usage: {program} [flags] [--flagfile FILE]"]
    for title, names in sections.items():
        if names:
            lines += ["", title, *(_describe(settings, name) for name in names)]
    return "\n".join(lines)


def groups(settings: type[FlagSet]) -> dict[str, list[str]]:
    """Sorts the flags by the first line of the docstring of the class that brings them in.

    The model's own class comes first, and the groups that every model has come last.
    """
    inheritance.ensure_dataclass(settings)
    own: dict[str, list[str]] = {}
    shared: dict[str, list[str]] = {}
    seen = set()
    for base in reversed(settings.__mro__):
        titles = own if issubclass(base, FlagSet) else shared
        for field in dataclasses.fields(base) if dataclasses.is_dataclass(base) else ():
            if field.name not in seen:
                seen.add(field.name)
                titles.setdefault(_title_of(base), []).append(field.name)
    return dict(reversed(own.items())) | shared


def _describe(settings: type[FlagSet], name: str) -> str:
    about = settings.about()[name]
    kind, choices = flags.kind_of(settings, name)
    head = f"  --[no]{name}" if kind is bool else f"  --{name}"
    if about.short:
        head += f", -{about.short}"
    if choices:
        head += f" {{{','.join(map(str, choices))}}}"
    if default := flags.show(getattr(settings(), name)):
        head += f"  (default: {default})"
    width, indent = min(shutil.get_terminal_size().columns, 100), " " * 6
    body = textwrap.wrap(about.help, width, initial_indent=indent, subsequent_indent=indent)
    return "\n".join([head, *body])


def _title_of(settings: type) -> str:
    first_line = (settings.__doc__ or "").partition("\n")[0]
    is_signature = first_line.startswith(f"{settings.__name__}(")  # A dataclass's default.
    return settings.__name__ if is_signature or not first_line else first_line
