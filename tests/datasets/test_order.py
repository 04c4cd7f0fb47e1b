import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from official.datasets import order
from official.datasets.pipeline import LocalBatchReader, take_rows
from official.datasets.source import ArraySource

plans = st.builds(order.Plan, st.integers(1, 40), st.integers(1, 12), st.integers(1, 6))


@given(plans, st.integers(1, 40))
def test_shares_cut_the_batch_between_micro_batches(plan, size):
    size = min(size, plan.batch_size)
    shares = [plan.local_rows(replica, size) for replica in range(plan.num_replicas)]
    assert [row for share in shares for row in share] == list(range(size))
    assert all(share.start % plan.micro_batch_size == 0 for share in shares if share)


@settings(max_examples=12)
@given(plans, st.integers(1, 50), st.integers(0, 99))
def test_readers_together_follow_the_order_from_any_position(plan, size, position):
    position %= 2 * size
    source = ArraySource(x=np.arange(size))
    readers = [
        LocalBatchReader(source, plan, replica, seed=3, shuffle=True, position=position, epochs=2)
        for replica in range(plan.num_replicas)
    ]
    expected = np.concatenate([order.epoch_order(3, epoch, size) for epoch in (0, 1)])[position:]
    found = []
    while len(found) < len(expected):
        found += [x for reader in readers for x in reader.read()["x"].numpy()]
    assert found == expected.tolist()


@settings(max_examples=12)
@given(plans, st.integers(1, 50), st.integers(0, 99))
def test_rows_that_are_only_copied_are_those_of_the_pipeline(plan, size, position):
    words = np.array([f"word {i}" for i in range(2 * size)])
    arrays = ArraySource(x=np.arange(4.0 * size).reshape(-1, 2), word=words)
    copied = arrays.select(np.arange(size) * 2)
    piped = copied.map(lambda example, _: example)
    assert piped.take_at_once(np.arange(1)) is None
    readers = [
        LocalBatchReader(source, plan, 0, seed=3, shuffle=True, position=position % size, epochs=2)
        for source in (copied, piped)
    ]
    for _ in range(2):
        np.testing.assert_equal(*(tf.nest.map_structure(np.array, r.read()) for r in readers))


def test_a_subclass_of_array_source_still_makes_its_own_examples():
    class Doubled(ArraySource):
        def example(self, index, key):
            return {"x": 2 * super().example(index, key)["x"]}

    reader = LocalBatchReader(
        Doubled(x=np.arange(3)), order.Plan(3, 3, 1), 0, seed=0, shuffle=False
    )
    assert reader.read()["x"].numpy().tolist() == [0, 2, 4]


def test_an_array_source_keeps_one_copy_of_its_rows():
    source = ArraySource(x=np.arange(3))
    assert np.shares_memory(np.asarray(source._tensors["x"]), source._arrays["x"])


def test_the_hash_is_splitmix64():
    # The first output of the published generator from the seed 0.
    assert order._split_mix(np.zeros(1, np.uint64))[0] == 0xE220A8397B1DCDAF


def test_stored_runs_keep_their_order_and_keys():
    assert order.epoch_order(0, 0, 8).tolist() == [3, 0, 1, 5, 2, 7, 4, 6]
    assert order.example_keys(1, 2, np.array([3])).tolist() == [[1585033211, 2996197488]]


def test_a_micro_batch_is_padded_as_if_it_were_alone():
    source = ArraySource(n=np.array([1, 2, 5])).map(lambda e, _: {"x": tf.ones([e["n"]])})
    reader = LocalBatchReader(source, order.Plan(3, 2, 1), 0, seed=0, shuffle=False)
    first_two = tf.function(lambda batch: take_rows(batch, 0, 2), input_signature=[reader.spec])
    assert first_two(reader.read())["x"].numpy().tolist() == [[1, 0], [1, 1]]
