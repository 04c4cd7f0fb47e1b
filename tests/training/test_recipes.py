"""A default that is written in a settings class counts, however it is written."""

import dataclasses

import pytest

from official.settings import flag_help, flags
from official.training.optional_flags import BatchNormFlags
from official.training.settings import Settings, flag

frozen = dataclasses.dataclass(frozen=True, kw_only=True)


@frozen
class NoAnnotation(Settings):
    learning_rate = 0.5


class NoDecorator(Settings):
    learning_rate: float = 0.5


class Neither(Settings):
    learning_rate = 0.5


class UnusedParent(Settings):
    learning_rate = 0.5


@frozen
class ChildOfUndecorated(UnusedParent):
    batch_size: int = 3


class PlainMixin:
    learning_rate = 0.5


@frozen
class FromPlainMixin(PlainMixin, Settings):
    pass


@frozen
class FromSecondBase(BatchNormFlags, NoAnnotation):
    pass


@pytest.mark.parametrize(
    "settings_class",
    [NoAnnotation, NoDecorator, Neither, ChildOfUndecorated, FromPlainMixin, FromSecondBase],
)
def test_the_default_counts_and_the_flag_still_works(settings_class):
    assert settings_class().learning_rate == settings_class.create({}).learning_rate == 0.5
    assert "--learning_rate, -lr  (default: 0.5)" in flag_help.text(settings_class, "python")
    assert settings_class.create(flags.parse(settings_class, ["-lr", "2"])).learning_rate == 2


def test_without_the_decorator_a_flag_is_a_flag_and_a_constant_a_constant():
    class Undecorated(Settings):
        width: int = flag(3, "The width.")
        table: dict = {}  # noqa: RUF012

    settings = Undecorated.create(flags.parse(Undecorated, ["--width", "5"]))
    assert (settings.width, settings.table, "table" in settings.about()) == (5, {}, False)


def test_a_new_flag_without_a_type_is_named():
    class Untyped(Settings):
        width = flag(3, "The width.")

    with pytest.raises(TypeError, match="'width' is a field but has no type annotation"):
        Untyped.create({})
