"""What a step asks of a GPU: few copies, no detour through the CPU, and little memory traffic.

The step is the second, with the copy of the next batch. `pytest -rP` prints the figures.
"""

import re

import pytest

from tests.gpu import plan
from tests.gpu.launches import mock_environment, mock_only
from tests.support import processes

pytestmark = [pytest.mark.slow, mock_only]

GPUS = range(plan.LAUNCHES["counts"].gpus)


def counted(*names):
    return pytest.mark.parametrize("job", [plan.COUNTED[name] for name in names], ids=names)


def steady_step(run):
    step = run["steps"][1]
    assert step["was_applied"]  # Or the update's kernels would be missing.
    return step


def total(events, kind, gpu):
    """Returns the events of one kind on a GPU, their number and their bytes."""
    chosen = [event for event in events if (event.kind, event.gpu) == (kind, gpu)]
    count, size = sum(e.count for e in chosen), sum(e.bytes for e in chosen)
    print(f"GPU {gpu}, {kind}: {count:,} with {size:,} bytes")
    return chosen, count, size


@counted("MNIST", "ResNet-20", "ResNet-50", "U-Net")
def test_a_step_makes_at_most_20_copies_to_a_gpu(seen, job):
    step = steady_step(seen(job))
    assert step["rows"] == [256, 256]
    for gpu in GPUS:
        copies, count, size = total(step["events"], "to_gpu", gpu)
        assert count <= 20, copies
        assert size >= 256 * pixels_of_an_image(step)  # The next batch is among them.


@counted("MNIST", "ResNet-20", "ResNet-50", "U-Net")
def test_a_step_makes_at_most_2_small_copies_from_a_gpu(seen, job):
    events = steady_step(seen(job))["events"]
    assert any(event.kind == "from_gpu" for event in events)
    for gpu in GPUS:
        copies, count, size = total(events, "from_gpu", gpu)
        assert count <= 2 and size <= 64_000, copies


@counted("DETR")
def test_detr_copies_only_for_its_matching_besides(seen, job):
    events = steady_step(seen(job))["events"]
    for gpu in GPUS:
        total(events, "to_gpu", gpu)
        copies, count, size = total(events, "from_gpu", gpu)
        # The matching takes two: its costs, and a scalar that tells the CPU that its branch runs.
        assert count <= 2 + 2 and size <= 64_000, copies


def pixels_of_an_image(step):
    _, height, width, *_ = step["image_shape"]
    return height * width


@counted(*plan.COUNTED)
@pytest.mark.parametrize("phase", ["training", "evaluation"])
def test_no_op_on_an_image_sized_tensor_runs_on_the_host(seen, job, phase):
    run = seen(job)
    step = steady_step(run)
    events = step["events"] if phase == "training" else run["evaluation_events"]
    large = [event for event in events if event.elements >= pixels_of_an_image(step)]
    assert any(event.kind == "kernel" for event in large)
    assert not [event for event in large if event.kind in ("cpu_kernel", "host_kernel")]


@pytest.mark.parametrize("fused", [plan.ONE_FUSED_BATCH_NORM], ids=[""])
@counted("ResNet-50")
def test_groups_of_batch_norm_add_at_most_5_percent_of_memory_traffic(seen, job, fused):
    fused_events = steady_step(seen(fused))["events"]
    kernels, _, least = total(fused_events, "kernel", gpu=0)
    assert sum(event.count for event in kernels if event.name == "FusedBatchNormV3") == 53
    _, _, ours = total(steady_step(seen(job))["events"], "kernel", gpu=0)
    print(f"Ratio: {ours / least:.3f}")
    assert ours <= 1.05 * least


@counted("MNIST", "ResNet-20", "ResNet-50", "U-Net")
def test_the_tensors_of_a_recipe_leave_half_of_a_16_gb_card_to_cudnn(seen, job):
    peak = steady_step(seen(job))["peak_bytes"]
    print(f"Peak: {peak:,} bytes")
    assert 0 < peak < 8e9


def test_running_out_of_memory_names_a_micro_batch_size_that_fits():
    # Nearly all of this model's memory goes with the micro-batch: 89 MB for one of 32.
    command = "-m official.unet --use_synthetic_data --depth 1 --base_filters 8 --crop_size 64"
    small_card = mock_environment(gpus=1, bytes_each=65_000_000)

    def train(*flags):
        flags = "-bs 32 --max_train_steps 1", *flags
        return processes.finish(processes.PYTHON, command, *flags, env=small_card)

    failed = train("--micro_batch_size 32")
    assert failed.status == 2, failed.output
    assert "Traceback" not in failed.output
    advice = re.search(r"ran out of memory.* Try (--micro_batch_size \d+)", failed.output)
    assert advice, failed.output
    retried = train(advice[1])
    assert retried.status == 0, retried.output
