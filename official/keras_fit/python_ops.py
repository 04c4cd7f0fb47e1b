"""Python inside a step, such as a `tf.numpy_function`. It runs once, in the user's process.

The chief asks the driver, and the driver gives every worker the results.
"""

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from official.internals import graph_hooks
from official.splitting.definitions import rename_callees

OP_TYPES = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
Arrays = list[np.ndarray]


def run(node: Any, arguments: Sequence[np.ndarray]) -> Arrays:
    """In the driver, for the `NodeDef` of such an op."""
    dtypes = list(map(tf.as_dtype, node.attr["Tin"].list.type))
    op = tf.raw_ops.EagerPyFunc if node.op == "EagerPyFunc" else tf.raw_ops.PyFunc
    with tf.device("CPU:0"):
        inputs = list(map(tf.constant, arguments, dtypes))
        results = op(input=inputs, token=node.attr["token"].s, Tout=node.attr["Tout"].list.type)
    return list(map(np.asarray, results))


class PythonCalls:
    """A worker's side. `ask` is None unless this is the chief."""

    def __init__(self, replicas: int, ask: Callable[[str, Arrays], None] | None) -> None:
        self._ask = ask
        self._changed = threading.Condition()
        self._asked = collections.Counter[str]()
        self._calls = collections.Counter[tuple[int, str]]()
        self._results = [
            collections.defaultdict(collections.deque[Arrays]) for _ in range(replicas)
        ]  # type: ignore[var-annotated]
        self._is_closed = False
        self._stand_ins: list[Callable[..., Arrays]] = []  # TensorFlow keeps them only weakly.

    def for_replica(self, definitions: Sequence[Any], replica: int) -> list[Any]:
        """Copies of `FunctionDef`s, named by `name_for`, in which a replica's calls come here."""
        copies = []
        for definition in definitions:
            copies.append(copy := graph_hooks.FunctionDef())
            copy.CopyFrom(definition)
            copy.signature.name = self.name_for(replica, definition.signature.name)
            for node in copy.node_def:
                rename_callees(node, functools.partial(self.name_for, replica))
                if node.op in OP_TYPES:
                    token = node.attr["token"].s.decode()
                    self._stand_ins.append(functools.partial(self._call, replica, token))
                    node.op = "PyFunc"
                    node.attr.pop("is_async", None)
                    node.attr["token"].s = graph_hooks.python_token(self._stand_ins[-1]).encode()
        return copies

    def name_for(self, replica: int, function: str) -> str:
        return f"{function}_of_replica_{replica}"

    def deliver(self, token: str, results: Arrays) -> None:
        with self._changed:
            for of_replica in self._results:
                of_replica[token].append(results)
            self._changed.notify_all()

    def close(self) -> None:
        """No more results will come."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _call(self, replica: int, token: str, *arguments: Any) -> Arrays:
        waiting = self._results[replica][token]
        with self._changed:
            self._calls[replica, token] += 1
            if self._ask and self._calls[replica, token] > self._asked[token]:
                self._asked[token] += 1
                self._ask(
                    token,
                    [
                        np.asarray(each, object if isinstance(each, bytes) else None)
                        for each in arguments
                    ],
                )
            self._changed.wait_for(lambda: waiting or self._is_closed)
            return waiting.popleft()
