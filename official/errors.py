"""The ways in which a run ends early. Each is shown as one message, with no traceback."""

import re
from collections.abc import Mapping
from typing import Any

__all__ = ["RunError", "Stopped", "UserError"]

FIX_OR_REMOVE = "Fix or remove it."  # The advice for a file that cannot be read.

# These would move the cursor, set a title or reverse the text.
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class RunError(Exception):
    """The run cannot continue: a peer is lost, or the loss is not finite.

    Attributes:
        cause: What has happened, in whole sentences.
        advice: What the user can do about it. A caller that knows better may replace it.
        status: The exit status of a command that ends with this error.
    """

    status = 1
    on_every_worker = False  # All raise it at the same point, so none is left waiting.
    already_shown = False

    def __init__(self, cause: object = "", advice: str = "") -> None:
        super().__init__(cause)
        self.cause = _with_whole_urls(str(cause))
        self.advice = advice

    def __str__(self) -> str:
        return f"{self.cause} {self.advice}" if self.advice else self.cause


class UserError(RunError):
    """A flag, file or cluster is wrong. The message names the cause and the fix."""

    status = 2


class Stopped(RunError):
    """A signal stopped the run, and the same command resumes it."""

    status = 75  # EX_TEMPFAIL


def stopped_and_saved(step: int) -> Stopped:
    return Stopped(f"Stopped and saved at step {step}.")


def stopped_without_saving() -> Stopped:
    return Stopped("Stopped. The last finished checkpoint is whole.")


def call_again(model_dir: object) -> str:
    """The advice for a run that a function started."""
    return f"To go on, call this again with model_dir={str(model_dir)!r}."


def to_json(error: RunError) -> dict[str, Any]:
    """The form in which an error goes to another process."""
    return {"status": error.status, "cause": error.cause, "advice": error.advice}


def from_json(fields: Mapping[str, Any]) -> RunError:
    kinds = {kind.status: kind for kind in (UserError, Stopped)}
    return kinds.get(fields["status"], RunError)(fields["cause"], fields.get("advice", ""))


def agreed(error: RunError) -> RunError:
    """Marks an error that follows from global values, so that every worker raises it."""
    error.on_every_worker = True
    return error


def printable(text: str, encoding: str = "utf-8") -> str:
    """Spells out what a terminal would act on or cannot show. Messages quote users' files."""
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], _with_whole_urls(text))
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _with_whole_urls(text: str) -> str:
    """`Path` makes s3:/name of s3://name."""
    return re.sub(r"\b(s3|gs):/(?!/)", r"\1://", text)
