"""Workers read copies of a source. These checks see that a copy gives what the user's would."""

import contextlib

import cloudpickle
import keras

from official.datasets import hashing
from official.errors import UserError
from official.keras_fit.sources import Source, Span

_EXAMPLES_TO_FIND_DRAWS = 8
_EXAMPLES_TO_FIND_CHANGES = 64


class SourceCopy(Source):
    """The script's own copy. It leaves the user's object unread, so that no file in it is opened.

    Attributes:
        packed: What `Source.unpack` makes another copy of.
    """

    def __init__(self, original: Source, deterministic: bool) -> None:
        self._original = original
        self.packed = _pack(original)
        copy = Source.unpack(self.packed)
        super().__init__(copy.examples, copy.target, copy.weight)
        self._check_draws(deterministic)

    def check_unchanged(self) -> None:
        """A callback may have changed the user's object, or only have read from it."""
        with contextlib.suppress(UserError):
            if _pack(self._original) == self.packed:
                return
        sample = Span(0, 0, True, 0, _EXAMPLES_TO_FIND_CHANGES)
        if len(self._original) != len(self) or (
            _digest(self._original, sample) != _digest(self, sample)
        ):
            raise UserError(
                "The source has changed during the call, but the workers have copies of it.",
                advice="Call fit once for each stage, with initial_epoch.",
            )

    def _check_draws(self, deterministic: bool) -> None:
        """Each worker would get a copy of a generator that the source owns, and draw the same."""
        sample = Span(0, 0, False, 0, _EXAMPLES_TO_FIND_DRAWS)
        if not len(self) or (first := _digest(self, sample)) == _digest(self, sample):
            return
        if deterministic or _digest(Source.unpack(self.packed), sample) == first:
            raise UserError(
                "The source has a random generator of its own, so its examples would depend on "
                "the number of workers.",
                advice="Seeding from `np.random`, `random` or `torch`, which are seeded for each "
                "example.",
            )


def _pack(source: Source) -> bytes:
    try:
        return cloudpickle.dumps(source)
    except Exception as error:  # An object may raise anything when it is pickled.
        raise UserError(
            f"The source cannot be sent to a worker: {error}.",
            advice="Open that object in `__getitem__`, and leave it out in `__getstate__`.",
        ) from None


def _digest(source: Source, span: Span) -> str:
    parts = keras.tree.flatten(source.read(span))
    return hashing.of_arrays(part for part in parts if part is not None)
