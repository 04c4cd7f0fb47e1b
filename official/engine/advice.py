"""Turns those errors of TensorFlow that a flag can fix into messages that name the flag."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from official.errors import UserError
from official.training.settings import Settings

# cuDNN and XLA report these under several kinds of error, so only the text tells.
_OUT_OF_MEMORY = re.compile(r"\bOOM\b|out of memory|failed to allocate", re.IGNORECASE)
_NOT_DETERMINISTIC = re.compile(r"[^\n}]*\bdeterminis[^\n]*", re.IGNORECASE)
# A message also lists the Python frames that made the op, whose paths and code could say anything.
_FRAME = re.compile(r"^([ \t]|File |Detected at ).*", re.MULTILINE)


@contextlib.contextmanager
def explaining(settings: Settings, micro_batch_size: int) -> Iterator[None]:
    """Wraps the call of a graph that runs the model on `micro_batch_size` examples at a time."""
    try:
        yield
    except tf.errors.OpError as error:
        message = _FRAME.sub("", error.message)
        if _OUT_OF_MEMORY.search(message):
            size = min(micro_batch_size, settings.batch_size)
            raise UserError(
                f"The device ran out of memory on a micro-batch of {size}.",
                advice=_how_to_use_less_memory(settings, size),
            ) from None
        if settings.deterministic and (refusal := _NOT_DETERMINISTIC.search(message)):
            flags = "--enable_xla or --deterministic" if settings.enable_xla else "--deterministic"
            raise UserError(
                "This model cannot run with these flags. TensorFlow says: "
                f"{refusal[0].strip().rstrip('.')}.",
                advice=f"Drop {flags}.",
            ) from None
        raise


def cause_of(error: tf.errors.OpError) -> str:
    """Its message in one line, without the frames."""
    return " ".join(_FRAME.sub("", error.message).split())


def _how_to_use_less_memory(settings: Settings, size: int) -> str:
    if size == 1:
        return "Make the images or the model smaller, or check that no other program uses the card."
    if settings.couples_whole_batch:
        return "--sync_bn cannot split a local batch. Lower --batch_size, or add replicas."
    group = settings.group_size or 1
    if size <= group:
        half = size // 2
        return f"Try --micro_batch_size {half} --bn_group_size {half}, which changes batch norm."
    half = max(size // 2 // group, 1) * group
    return (
        f"Try --micro_batch_size {half}. The batch and its gradient stay the same, unless a task "
        "has Keras's own batch norm or random layers."
    )
