"""`api.fit` on GPUs: stock batch norm, dropout and augmentation give one hash."""

import os

import pytest

from tests.fitting.test_scripts import command, seen_in
from tests.gpu.launches import mock_environment, mock_only
from tests.support import processes

pytestmark = [pytest.mark.slow, mock_only]
LARGE = ["MobileNetV3Small", "EfficientNetB0"] if os.environ.get("THOROUGH") else []


@pytest.mark.parametrize("network", ["small", *LARGE])
def test_one_gpu_gives_the_bits_of_three_and_of_two_workers(network):
    def run(**flags):
        arguments = command(network=network, cpu_fallback=False, **flags)
        return seen_in(processes.finish(*arguments, env=mock_environment(gpus=3), timeout=900))

    assert run(num_gpus=1) == run(num_gpus=3) == run(num_gpus=1, num_workers=2)
