"""`--portable`, and what a deterministic run knows of its hardware.

The flag must come before a process's first op, so those runs have processes of their own.
`python -m benchmarks.portable` compares emulated processors.
"""

import json
import re
from pathlib import Path

import pytest
import tensorflow as tf

from official.command import hardware
from official.engine.tracing import graphs
from official.errors import UserError
from official.internals import graph_hooks
from official.portable import portable_ops
from official.training.settings import Settings
from official.verify import reference
from tests.support import ROOT, processes, run
from tests.support.processes import PYTHON
from tests.support.toy import slope, source, toy


@pytest.mark.slow
def test_approximations_are_replaced_refused_or_named():
    hostile = {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE", "TF_ENABLE_ONEDNN_OPTS": "0"}
    done = processes.finish(PYTHON, "-m tests.training.portable_cases", env=hostile)
    assert done.status == 0, done.output
    seen = json.loads(Path("seen.json").read_text())
    assert seen["inexact_roots"] == 0
    assert seen["approximations"] == []
    assert seen["numpy_has_avx512"] is False
    assert "cannot be --portable: its op Rsqrt approximates" in seen["refusal"]
    assert "cannot be --portable: MatMul in float64 rounds" in seen["float64"]
    assert re.findall("not known to be portable: (.*)", done.output) == [
        "PyFunc.",
        "Digamma, Lgamma.",
    ]
    stored = json.loads(Path("run/config.json").read_text())
    assert stored["settings"]["portable"] and stored["settings"]["deterministic"]
    assert "instruction set" not in stored["hardware"]


@pytest.mark.slow
def test_this_machine_reproduces_the_reference():
    pinned = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.M))
    libraries = {name: version for name, version in reference.versions().items() if name in pinned}
    processes.require(
        libraries.items() <= pinned.items(), "It takes the versions of constraints.txt"
    )
    done = processes.finish(PYTHON, "-m official.verify --reference", timeout=900)
    assert done.status == 0, done.output
    assert len(re.findall(r"same +same\n", done.output)) == 4


def test_the_reference_is_of_the_stated_runs_and_the_pinned_versions():
    stored, pinned = reference.read(), (ROOT / "constraints.txt").read_text()
    flags = {module: f"{reference.SHARED_FLAGS} {own}" for module, own in reference.RUNS.items()}
    assert {module: entry["flags"] for module, entry in stored["runs"].items()} == flags
    del stored["versions"]["C library"]
    assert all(f"\n{name}=={version}\n" in pinned for name, version in stored["versions"].items())


def test_other_bits_are_reported_with_the_versions_that_differ(monkeypatch, capsys):
    expected = reference.stored_outcome("official.mnist")
    versions = reference.read()["versions"] | {"numpy": "1.0"}
    monkeypatch.setattr(
        reference, "reproduce", lambda _: reference.Outcome("0" * 64, expected.eval)
    )
    monkeypatch.setattr(reference, "versions", lambda: versions)
    assert not reference.check("official.mnist")
    assert re.search(r"DIFFERS +same\n\n.*has numpy 1.0 in place of", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: tf.nn.softmax(x @ x), set()),
        (lambda x: tf.cast(x, tf.float64) @ tf.cast(x, tf.float64), {"MatMul in float64"}),
        (lambda x: tf.exp(tf.cast(x, tf.bfloat16)), {"Exp in bfloat16"}),
        (lambda x: tf.cond(x[0, 0] > 0, lambda: tf.linalg.cholesky(x), lambda: x), {"Cholesky"}),
        (lambda x: tf.raw_ops.Erfc(x=x), {"Erfc"}),
        (lambda x: tf.function(tf.exp, jit_compile=True)(x), {"XLA's compiled code"}),
        (lambda x: tf.raw_ops.Erfc(x=tf.cast(x, tf.float64)), set()),
        (lambda x: tf.math.lgamma(x, name="portable") + tf.math.lgamma(x, name="portable"), set()),
    ],
)
def test_unknown_ops_are_found(function, names):
    graph = graphs.trace(function, tf.TensorSpec([2, 2])).graph
    assert portable_ops.unknown(graph_hooks.all_nodes(graph)) == names


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"deterministic": False}, "implies --deterministic"),
        ({"dtype": "bf16"}, "--dtype bf16 takes kernels by processor"),
        ({"enable_xla": True}, "--enable_xla takes kernels by processor"),
    ],
)
def test_flags_that_cannot_be_portable(flags, message):
    with pytest.raises(UserError, match=message):
        Settings.create({"portable": True, **flags})


def test_a_resume_on_other_hardware_warns(monkeypatch, capsys):
    def resume(step):
        flags = "--deterministic --model_dir run -te 9 --max_train_steps"
        run(toy(slope, source(x=[1])), flags, step)
        return capsys.readouterr().err

    assert "The bits may change" not in resume(1) + resume(2)
    monkeypatch.setattr(hardware, "_vendor", lambda: "Other")
    assert re.search(r"with the hardware: vendor \w+ to Other\..*--portable", resume(3))
    assert "The bits may change" not in resume(4)
