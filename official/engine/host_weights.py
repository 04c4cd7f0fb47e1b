"""Weights as arrays on the host: their names, their hash, and whether they are fit to be saved."""

import collections
import hashlib
from collections.abc import Iterable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from official.distribute.process_group import ProcessGroup
from official.errors import RunError, agreed
from official.run import checkpoints


def by_name(variables: Iterable[keras.Variable], prefix: str = "") -> Mapping[str, keras.Variable]:
    """Names variables by their Keras paths, and numbers those that share one."""
    named, seen = {}, collections.Counter[str]()
    for variable in variables:
        suffix = f"#{seen[variable.path]}" if seen[variable.path] else ""
        seen[variable.path] += 1
        named[f"{prefix}{variable.path}{suffix}"] = variable
    return named


def frozen(variable: tf.Variable) -> np.ndarray:
    """Its value on the host. A CPU's is not copied: TensorFlow does that if it has to change it."""
    return np.asarray(variable.read_value())


def sha256(arrays: Iterable[np.ndarray]) -> str:
    sha = hashlib.sha256()
    for array in arrays:
        sha.update(np.asarray(array, order="C").reshape(-1).view(np.uint8).data)
    return sha.hexdigest()


def weights_by_replica(model: keras.Model, process_group: ProcessGroup) -> list[list[np.ndarray]]:
    copies = [process_group.strategy.experimental_local_results(w.value) for w in model.weights]
    return [list(map(frozen, replica)) for replica in zip(*copies, strict=True)]


def check_same_hashes(hashes: Sequence[str], step: int) -> None:
    if differing := [replica for replica, sha in enumerate(hashes) if sha != hashes[0]]:
        raise agreed(
            RunError(
                f"At step {step} the weights of replica {differing[0]} differ from those of "
                "replica 0, so they were not saved.",
                advice="Look for faulty hardware, unlike devices, or a layer that assigns to its "
                "own variables.",
            )
        )


def weights_that_must_be_finite(model: keras.Model) -> dict[str, keras.Variable]:
    """All but those that are infinite by design, as a mask or a running maximum may start out."""
    weights = by_name(model.weights, checkpoints.MODEL)
    return {name: w for name, w in weights.items() if w.trainable or _is_finite(frozen(w.value))}


def check_finite(arrays: Mapping[str, np.ndarray], step: int) -> None:
    for name, array in arrays.items():
        if not _is_finite(array):
            raise RunError(
                f"At step {step} {name} is not finite, so the weights were not saved.",
                advice="Lower the learning rate, or check the data.",
            )


def _is_finite(array: np.ndarray) -> bool:
    return array.dtype.hasobject or bool(np.isfinite(array).all())
