"""No graph that runs under --deterministic holds a sum whose order depends on timing."""

import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from official.errors import UserError
from official.internals import tf_hooks
from tests.detr.scenarios import TINY
from tests.detr.support import coco_content, write_coco
from tests.support import run
from tests.support.toy import source, toy


def float_sums(run_metadata):
    """The number of terms of each sum of floats, in the graphs as Grappler has left them."""
    graphs = [graph.post_optimization_graph for graph in run_metadata.function_graphs]
    nodes = [node for graph in graphs for node in graph.node]
    nodes += [node for graph in graphs for f in graph.library.function for node in f.node_def]
    sums = [node for node in nodes if "AddN" in node.op or "AccumulateN" in node.op]
    return [node.attr["N"].i for node in sums if tf.as_dtype(node.attr["T"].type).is_floating]


@pytest.mark.slow
def test_no_optimized_graph_of_detr_adds_three_floats_at_once(tmp_path):
    write_coco(tmp_path / "data", coco_content([2, 0, 3, 1, 1]))
    context.enable_graph_collection()
    try:
        flags = "--deterministic -bs 4 --micro_batch_size 1 --max_train_steps 1 --data_dir data"
        run("detr", TINY, flags)
        terms = float_sums(context.export_run_metadata())
    finally:
        context.disable_graph_collection()
    assert set(terms) == {2}


def test_a_sum_that_was_traced_elsewhere_is_refused():
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def from_elsewhere(x):
        return tf_hooks.stock_add_n([x, x * x, -x])

    def loss(model, batch):
        return from_elsewhere(batch["x"]) * model.w

    run(toy(loss, source(x=[1])))
    with pytest.raises(UserError, match=r"adds floats with tf\.add_n"):
        run(toy(loss, source(x=[1])), "--deterministic")
