"""Several GPUs compute what one does, under every strategy, dtype and all-reduce."""

import numpy as np
import pytest

from tests.gpu import plan
from tests.gpu.launches import mock_only
from tests.support import layouts

pytestmark = pytest.mark.slow


def against_one_gpu(jobs):
    pairs = [(job, plan.REFERENCES[job.model]) for job in jobs]
    return pytest.mark.parametrize(("job", "reference"), pairs, ids=[job.name for job in jobs])


def assert_close(ours, reference, gradient_tolerance, loss_tolerance):
    """The first gradient, and the losses of all steps, which also show the updates."""
    gradient, expected = (
        np.concatenate([part.ravel() for part in run["gradient"]]) for run in (ours, reference)
    )
    assert np.linalg.norm(gradient - expected) < gradient_tolerance * np.linalg.norm(expected)
    for step, expected_step in zip(ours["steps"], reference["steps"], strict=True):
        total, expected_total = (sum(s["losses"].values()) for s in (step, expected_step))
        assert total == pytest.approx(expected_total, rel=loss_tolerance)


@pytest.mark.parametrize("job", [*plan.REFERENCES.values(), *plan.TRAINED])
def test_every_gpu_takes_part_and_every_example_counts_once(seen, job):
    run = seen(job)
    assert run["results"]["device"] == "GPU"
    assert run["results"]["num_replicas"] == plan.LAUNCHES[job.launch].gpus
    assert all(run["steps"][0]["rows"])
    assert [step["examples"] for step in run["steps"]] == plan.BATCH_SIZES


@against_one_gpu(plan.SAME_BITS)
def test_deterministic_gives_the_hash_and_the_evaluation_of_one_gpu(seen, job, reference):
    layouts.assert_same_run(seen(job)["results"], seen(reference)["results"])


@against_one_gpu(plan.FLOAT_SUMS)
def test_float_sums_differ_from_one_gpu_by_rounding(seen, job, reference):
    assert_close(seen(job), seen(reference), gradient_tolerance=1e-5, loss_tolerance=1e-3)


@against_one_gpu(plan.COMPRESSED)
def test_gradients_sent_as_fp16_stay_close(seen, job, reference):
    assert_close(seen(job), seen(reference), gradient_tolerance=2e-3, loss_tolerance=1e-2)


@against_one_gpu(plan.SIXTEEN_BITS)
def test_sixteen_bits_stay_close_to_fp32(seen, job, reference):
    assert_close(seen(job), seen(reference), gradient_tolerance=0.15, loss_tolerance=0.05)


@pytest.mark.parametrize("reference", [plan.ONE_GROUP])
@pytest.mark.parametrize("job", plan.SYNC_BN)
def test_sync_bn_is_batch_norm_over_the_whole_batch(seen, job, reference):
    assert_close(seen(job), seen(reference), gradient_tolerance=1e-3, loss_tolerance=1e-2)


@mock_only
@pytest.mark.parametrize("job", plan.SIXTEEN_BITS)
def test_sixteen_bits_reach_the_convolutions(seen, job):
    events = seen(job)["steps"][0]["events"]
    dtypes = {e.dtype for e in events if e.kind == "kernel" and e.name.startswith("Conv2D")}
    assert ("half" if "fp16" in job.flags else "bfloat16") in dtypes


@mock_only
@pytest.mark.parametrize("job", [job for job in plan.TRAINED if job.launch.startswith("mirrored")])
def test_an_idle_replica_does_not_make_the_graph_be_built_again(seen, job):
    first, *later = seen(job)["steps"]
    assert 0 in later[0]["rows"]
    assert any(event.kind == "build" for event in first["events"])
    assert not [event for step in later for event in step["events"] if event.kind == "build"]


@mock_only
@pytest.mark.parametrize(
    "job", [job for job in plan.TRAINED if job.launch.startswith(("mirrored", "workers"))]
)
def test_the_all_reduce_is_nccl_unless_another_is_asked_for(seen, job):
    flags = f"{plan.LAUNCHES[job.launch].flags} {job.flags}"
    events = seen(job)["steps"][0]["events"]
    used = {event.name for event in events if event.kind == "collective"}
    if "hierarchical_copy" in flags:
        assert not used  # It is made of plain copies and additions.
    else:
        assert used == {"ring" if "ring" in flags else "nccl"}
