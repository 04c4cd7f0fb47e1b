"""The clock that times a step's all-reduce from inside the graph."""

import threading

import numpy as np
import tensorflow as tf

from official.engine.observers.step_times import AllReduceClock


def reading(read):
    """An op in place of `tf.timestamp`, whose time is what `read` returns."""
    return tf.numpy_function(lambda: np.float64(read()), [], tf.float64)


def test_it_counts_from_the_gradients_to_their_sums(monkeypatch):
    now = [0]
    has_started = threading.Event()

    def read():
        seconds = now[0]
        has_started.set()
        return seconds

    def backward_pass():
        now[0] += 100
        return np.float32(1)

    def all_reduce(gradient):
        assert has_started.wait(60)
        now[0] += 7
        return gradient

    @tf.function
    def step():
        sent = tf.numpy_function(backward_pass, [], tf.float32, stateful=False)
        received = tf.numpy_function(all_reduce, [sent], tf.float32, stateful=False)
        clock.watch([sent], [received])

    monkeypatch.setattr(tf, "timestamp", lambda: reading(read))
    clock = AllReduceClock()
    step()
    assert clock.last_seconds() == 7


def test_a_late_first_reading_gives_no_negative_time(monkeypatch):
    """The first reading is held up, and the second may overtake it unless it waits."""
    times = iter([1, 2])
    has_ended = threading.Event()

    def first():
        has_ended.wait(1)
        return next(times)

    def second():
        seconds = next(times)
        has_ended.set()
        return seconds

    readers = iter([first, second])
    monkeypatch.setattr(tf, "timestamp", lambda: reading(next(readers)))
    clock = AllReduceClock()
    tf.function(lambda sent: clock.watch([sent], [2 * sent]))(tf.constant(1.0))
    assert clock.last_seconds() == 1
