"""Runs with --portable, in one process. test_portable.py holds the answers."""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from official.command import process
from official.errors import UserError
from tests.support import run
from tests.support.toy import source, toy

X = np.linspace(0.5, 9, 64, dtype=np.float32)


def with_approximations(model, batch):
    """Grappler would make two more of these quotients."""
    x = batch["x"] + model.w
    return tf.math.rsqrt(x) + tf.math.log(x) + tf.nn.gelu(x) + 1 / x + x / X


def with_raw_op(model, batch):
    return tf.raw_ops.Rsqrt(x=batch["x"]) * model.w


def with_wide_product(model, batch):
    x = tf.cast(batch["x"] * model.w, tf.float64)
    return tf.cast(x @ tf.eye(64, dtype=tf.float64), tf.float32)


def inexact_roots(model, batch):
    return {"inexact": tf.math.count_nonzero(tf.math.rsqrt(batch["x"]) != 1 / np.sqrt(X))}


def through_python(example, key):
    return {"x": tf.ensure_shape(tf.numpy_function(np.exp, [example["x"]], tf.float32), [64])}


def observe():
    rows, seen = source(x=[X]), {}
    classes = toy(with_approximations, rows, rows, metrics=inexact_roots)
    seen["inexact_roots"] = run(classes, "--portable --model_dir run -lr 0")["eval"]["inexact"]

    context.enable_graph_collection()
    run(classes, "--portable -lr 0")
    graphs = [
        each.post_optimization_graph for each in context.export_run_metadata().function_graphs
    ]
    context.disable_graph_collection()
    nodes = [node for graph in graphs for node in graph.node]
    nodes += [node for graph in graphs for f in graph.library.function for node in f.node_def]
    assert any(node.op == "Sqrt" for node in nodes)
    approximations = [node for node in nodes if node.op in ("Erfc", "Reciprocal", "Rsqrt")]
    seen["approximations"] = [n.op for n in approximations if n.attr["T"].type == tf.float32]

    unknown = toy(
        lambda model, batch: tf.math.lgamma(batch["x"] + model.w), rows.map(through_python)
    )
    run(unknown, "--portable")
    for name, loss in {"refusal": with_raw_op, "float64": with_wide_product}.items():
        try:
            run(toy(loss, rows), "--portable")
        except UserError as error:
            seen[name] = str(error)
    seen["numpy_has_avx512"] = "X86_V4" in np.show_config(mode="dicts")["SIMD Extensions"]["found"]
    return seen


if __name__ == "__main__":
    try:
        Path("seen.json").write_text(json.dumps(observe()))
    except process.NeedsRestart as need:
        need.restart([sys.executable, *sys.orig_argv[1:]])
