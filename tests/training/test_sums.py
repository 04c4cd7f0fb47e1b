import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from official.engine.sums import fixed_point
from official.engine.sums.buffers import Buffers


@settings(max_examples=25)
@given(st.lists(st.floats(-(2.0**40), 2.0**40, width=32), min_size=1, max_size=8))
def test_a_ledger_sums_to_the_exact_total(values):
    packer = fixed_point.SumPacker()
    total = sum(packer.pack({"x": tf.constant(value)}) for value in values)
    unpacked = float(packer.unpack(total)["x"])
    assert unpacked == pytest.approx(math.fsum(values), rel=1e-15, abs=1e-11)


@pytest.mark.parametrize("values", [(2.0**70, 0.25, -(2.0**70)), (-(2.0**46), -(2.0**60), 2.0**45)])
def test_a_ledger_takes_the_squared_errors_of_unscaled_targets(values):
    packer = fixed_point.SumPacker()
    total = sum(packer.pack({"x": tf.constant(value)}) for value in values)
    assert float(packer.unpack(total)["x"]) == math.fsum(values)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e30])
def test_a_value_that_does_not_fit_spoils_only_itself(bad):
    packer = fixed_point.SumPacker()
    total = sum(packer.pack({"x": tf.constant([x, 1.0])}) for x in (bad, 2.0))
    assert np.array_equal(packer.unpack(total)["x"], [np.nan, 2], equal_nan=True)


@pytest.mark.parametrize("counts", [(16_777_216, 1), (1_500_000_000, 1_500_000_000)])
def test_counts_stay_exact_past_float32_and_int32(counts):
    packer = fixed_point.SumPacker()
    total = sum(packer.pack({"x": tf.zeros([]), "n": tf.constant(n)}) for n in counts)
    assert packer.unpack(total)["n"] == sum(counts)


def test_buffers_give_back_what_they_took():
    shapes = [(2, 3), (1024, 1024), (), (5,)]
    tensors = [tf.random.stateless_normal(shape, [1, 2]) for shape in shapes]
    buffers = Buffers(shapes, fuse=True)
    fused = buffers.fuse(tensors)
    assert [tuple(buffer.shape) for buffer in fused] == [(12,), (1024, 1024)]
    assert list(map(tf.TensorSpec.from_tensor, fused)) == buffers.specs(tf.float32)
    assert all(map(np.array_equal, buffers.split(fused), tensors))
