"""The ways in which a run ends early. Each is shown as one message, with no traceback."""

import re

__all__ = ["RunError", "Stopped", "UserError"]

_ADVICE = " To go on"
# These would move the cursor, set a title or reverse the text.
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class RunError(Exception):
    """The run cannot continue: a peer is lost, or the loss is not finite."""

    status = 1
    on_every_worker = False  # All raise it at the same point, so none is left waiting.
    already_shown = False


class UserError(RunError):
    """A flag, file or cluster is wrong. The message names the cause and the fix."""

    status = 2


class Stopped(RunError):
    """A signal stopped the run, and the same command resumes it."""

    status = 75  # EX_TEMPFAIL

    def advise(self, how: str) -> None:
        """Ends the message with how to resume, in place of any earlier advice."""
        self.args = (f"{cause_of(self)}{_ADVICE}{how}",)


def cause_of(error: RunError) -> str:
    """The message without advice on resuming. Errors pass between processes as text alone."""
    return str(error).partition(_ADVICE)[0]


def error_for(status: int, message: str) -> RunError:
    """Rebuilds an error that another worker sent."""
    kinds = {kind.status: kind for kind in (UserError, Stopped)}
    return kinds.get(status, RunError)(message)


def agreed(error: RunError) -> RunError:
    """Marks an error that follows from global values, so that every worker raises it."""
    error.on_every_worker = True
    return error


def printable(text: str, encoding: str = "utf-8") -> str:
    """Spells out what a terminal would act on or cannot show. Messages quote users' files."""
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)
