"""The known answers to core_cases.py, in layouts of several sizes."""

import numpy as np
import pytest

from official.datasets.order import epoch_order
from tests.support import layouts
from tests.training.core_cases import TREE_SIZES, tree_rows
from tests.training.test_tree import sum_by_halves


@pytest.fixture(params=layouts.WITH_CASES)
def seen(request, observed):
    return observed(request.param)


def test_steps_are_disjoint_and_each_example_is_decoded_once(seen):
    visits = seen["visits"]["12"]
    assert [len(step) for step in visits["steps"]] == [4, 4, 4]
    assert sorted(np.concatenate(visits["steps"])) == visits["decoded"] == list(range(12))


def test_each_epoch_sees_each_example_once_in_its_own_order(seen, observed):
    steps = seen["visits"]["101"]["steps"]
    first, second = np.concatenate(steps[:26]), np.concatenate(steps[26:])
    assert sorted(first) == sorted(second) == list(range(101))
    assert list(first) != list(second)
    assert steps == observed("one_device")["visits"]["101"]["steps"]


def test_a_last_batch_of_one_is_a_step_like_any_other(seen):
    w, targets = 0.0, epoch_order(0, 0, 9) ** 2
    for start in (0, 4, 8):
        w -= 0.5 * (w - targets[start : start + 4].mean())
    assert seen["short_batch"]["step"] == 3
    assert seen["short_batch"]["w"] == pytest.approx(w, rel=1e-6)
    assert np.isfinite(seen["short_batch"]["log"][0]["loss"])


def test_loss_and_accuracy_are_those_of_the_whole_batch(seen):
    reports = seen["means"]["2"] + seen["means"]["3"]
    assert [(r["loss"], r["accuracy"], r["examples"]) for r in reports] == [(3.0, 0.75, 4)] * 4


def test_evaluation_counts_each_example_once(seen):
    found = [(result["examples"], result["loss"]) for result in seen["means"]["counts"]]
    assert found == [(size, (size - 1) / 2) for size in (1, 5, 6, 7, 13)]


@pytest.mark.parametrize("layout", ["mirrored_2", "workers_2"])
def test_a_constant_stays_constant_over_500_steps(observed, layout):
    [record] = observed(layout)["means"]["long"]
    assert (record["step"], record["examples"], record["loss"]) == (500, 1000, 1.0)


def test_dropout_masks_belong_to_examples(seen, observed):
    assert len({tuple(mask) for mask in seen["dropout"]}) == 8
    assert set(np.ravel(seen["dropout"])) == {0, 2}
    assert seen["dropout"] == observed("one_device")["dropout"]


def test_a_penalty_is_applied_once(seen):
    assert seen["penalty"] == pytest.approx(1.6)


def test_clipping_comes_after_the_sum(seen):
    assert seen["clipping"] == pytest.approx(-1)


def test_normalizers_are_global_and_zero_gives_zero(seen):
    assert seen["normalizer"] == [[1.0, 0.0], [0.0, 1.0]]  # The loss, and w after its step from 1.


def test_an_overflow_on_one_replica_makes_all_skip_and_halve_the_scale(seen):
    assert {tuple(worker) for worker in seen["overflow"]} == {(1, 0, 2**14), (2, -4, 2**14)}


def test_weights_slots_and_step_come_from_the_chief(seen):
    # With momentum 0.9 and a gradient of 1, w goes from 0 to -1, and then to -2.9.
    found = {(step, round(w, 5)) for step, w in seen["unlike_starts"]["seen"]}
    assert found == {(1, -1), (2, -2.9)}
    assert seen["unlike_starts"]["strays"] == []


def test_two_micro_batches_add_up_to_the_same_bits(seen):
    assert seen["two_terms"] == [value.hex() for value in (-(2.0**-60), -0.5 - 2.0**-23, -0.0)]


def test_two_micro_batches_give_one_hash_over_many_steps(seen, observed):
    assert seen["two_terms_at_length"] == observed("one_device")["two_terms_at_length"]
    assert seen["two_terms_at_length"][1] != 0


def test_gradients_add_up_by_halves(seen):
    for count, weights in zip(TREE_SIZES, seen["by_halves"], strict=True):
        rows = tree_rows(count)[epoch_order(0, 0, count)]
        np.testing.assert_array_equal(np.float32(weights), -sum_by_halves(rows))


def test_three_terms_add_up_in_order_in_the_input_the_step_and_evaluation(seen):
    in_order = dict.fromkeys(["add_n", "plus", "source_add_n", "source_plus"], 0)
    assert seen["three_terms"] == [in_order, in_order]


def test_sparse_and_missing_gradients(seen):
    assert seen["sparse"] == [5, 0.75, 1, 0.25, 1]
