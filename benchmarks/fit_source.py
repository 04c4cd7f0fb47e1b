"""Counts the bytes that the script of `api.fit` sends to its workers in a step."""

import argparse
import socket
from typing import Any
from unittest import mock

import keras
import numpy as np

from official import api

BATCH_SIZE, STEPS = 64, 20
IMAGE = np.zeros([64, 64, 3], np.uint8)


class Examples:
    def __len__(self) -> int:
        return BATCH_SIZE * STEPS

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        return IMAGE, 0


def bytes_a_step(workers: int, x: Any, y: Any = None) -> float:
    """The mean of the steps between the first and the last, over all sockets of this process."""
    model = keras.Sequential([keras.layers.Rescaling(1 / 255), keras.layers.Flatten()])
    model.add(keras.layers.Dense(2, "softmax"))
    model.compile("sgd", "sparse_categorical_crossentropy")
    sent: list[int] = []
    totals = []
    write = socket.SocketIO.write

    def counting(stream: socket.SocketIO, content: Any) -> int | None:
        count = write(stream, content)
        sent.append(count or 0)
        return count

    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: totals.append(sum(sent))
    )
    with mock.patch.object(socket.SocketIO, "write", counting):
        api.fit(
            model, x, y, batch_size=BATCH_SIZE, callbacks=[note], num_workers=workers, verbose=0
        )
    return (totals[-2] - totals[0]) / (STEPS - 2)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    arrays = np.stack([IMAGE] * len(Examples())), np.zeros(len(Examples()))
    print(f"arrays, 2 workers: {bytes_a_step(2, *arrays):,.0f} bytes a step")
    for count in (2, 4):
        print(f"a source, {count} workers: {bytes_a_step(count, Examples()):,.0f} bytes a step")
