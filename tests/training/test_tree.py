"""The order in which --deterministic adds gradients, and the micro-batches that it takes."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from official.command import tuning
from official.datasets.order import Plan, epoch_order
from official.engine.sums import tree
from tests.support import classes_of, run
from tests.support.toy import regression, source, toy
from tests.training.core_cases import sum_of_rows, tree_rows


def sum_by_halves(rows):
    if len(rows) == 1:
        return rows[0]
    first, second = np.array_split(rows, 2)
    return sum_by_halves(first) + sum_by_halves(second)


@given(st.integers(1, 300), st.integers(1, 5), st.integers(1, 40))
def test_the_subtrees_of_any_layout_make_up_one_tree(batch_size, size, replicas):
    plan = Plan(batch_size, size, replicas)
    rows = tree_rows(plan.num_micro_batches)
    sums = {}
    for replica in range(replicas):
        nodes = tree.subtrees(plan, replica)
        own = sorted({row // size for row in plan.local_rows(replica)})
        assert [index for node in nodes for index in node] == own
        sums |= {node: sum_by_halves(rows[node]) for node in nodes}
    np.testing.assert_array_equal(tree.total(range(len(rows)), sums), sum_by_halves(rows))


@pytest.mark.parametrize(("count", "replicas"), [(7, 2), (8, 2), (8, 8), (24, 8), (256, 64)])
def test_in_the_usual_layouts_a_replica_sends_one_gradient(count, replicas):
    plan = Plan(count, 1, replicas)
    assert {len(tree.subtrees(plan, replica)) for replica in range(replicas)} == {1}


def test_the_rows_of_these_tests_show_the_order():
    rows = tree_rows(5)
    assert (sum_by_halves(rows) != sum(rows)).any()


@settings(max_examples=8)
@given(st.integers(3, 21), st.integers(0, 9), st.integers(1, 4))
def test_a_step_adds_by_halves_also_in_a_short_batch(count, missing, replicas):
    classes = sum_of_rows(count)
    run(classes, "--deterministic -bs", count + missing, "-ng", replicas)
    rows = np.pad(tree_rows(count)[epoch_order(0, 0, count)], [(0, missing), (0, 0)])
    np.testing.assert_array_equal(classes[1].last.model.v.numpy(), -sum_by_halves(rows))


@pytest.mark.parametrize(
    ("model", "flags", "size"),
    [
        ("mnist", {}, 16),
        ("mnist", {"batch_size": 1024}, 64),
        ("resnet", {}, 32),  # Batch norm's groups allow no less.
        ("resnet", {"bn_group_size": 16}, 16),
        ("unet", {}, 1),
        ("detr", {}, 4),
    ],
)
def test_a_new_deterministic_run_keeps_eight_replicas_busy(model, flags, size):
    chosen = classes_of(model)[0].create({"deterministic": True, **flags})
    assert tuning.deterministic_micro_batch_size(chosen) == size


@given(st.integers(1, 2000), st.sampled_from([1, 3, 16, 32]))
def test_there_are_eight_micro_batches_whenever_there_are_eight_groups(batch, group):
    flags = {"deterministic": True, "batch_size": batch, "bn_group_size": group}
    size = tuning.deterministic_micro_batch_size(classes_of("resnet")[0].create(flags))
    assert size % min(group, batch) == 0
    assert batch // size >= min(8, batch // group)


@pytest.mark.parametrize(("flags", "size"), [({"batch_size": 64}, 32), ({"batch_size": 8}, 16)])
def test_a_stored_micro_batch_follows_larger_groups(flags, size):
    stored = {"deterministic": True, "batch_size": 16, "micro_batch_size": 16}
    assert classes_of("resnet")[0].create(flags, stored).micro_batch_size == size


def test_a_run_keeps_the_micro_batches_that_it_began_with(capsys):
    settings_class, task = toy(regression, source(x=range(64)))

    class Unset(settings_class):
        micro_batch_size = None
        batch_size = 32
        train_epochs = 2

    def layout_line(flags):
        run((Unset, task), "--model_dir run", flags)
        return capsys.readouterr().out

    assert "in micro-batches of 4;" in layout_line("--deterministic --max_train_steps 1")
    assert "in micro-batches of 4;" in layout_line("--max_train_steps 2")
    config = json.loads(Path("run/config.json").read_text())
    config["settings"]["micro_batch_size"] = None  # As 0.2.0 stored it.
    Path("run/config.json").write_text(json.dumps(config))
    assert "in micro-batches of 32;" in layout_line("--max_train_steps 3")
