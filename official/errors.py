"""The ways in which a run ends early. Each is shown as one message, with no traceback."""

__all__ = ["RunError", "Stopped", "UserError"]

_ADVICE = " To go on"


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
