import re
from pathlib import Path

import pytest
import tensorflow as tf

from examples import next_letter
from official.verify import runs
from official.verify.verifier import Verifier
from tests.support import processes, run
from tests.support.processes import PYTHON
from tests.support.toy import source, toy
from tests.verify import faulty

VERIFY = (PYTHON, "-m official.verify")


@pytest.fixture
def verifier_here(tmp_path, monkeypatch):
    """Makes a verifier whose runs are in this process."""

    def make(classes, *flags):
        def launch(module, flags, environment=None):
            try:
                run(classes, *flags)
            except Exception as error:
                return 1, str(error)
            return 0, ""

        monkeypatch.setattr("official.verify.runs.launch", launch)
        return Verifier("model", flags, 4, tmp_path)

    return make


@pytest.fixture
def verify_here(verifier_here):
    """Verifies two mirrored replicas. `.ci/run` does all layouts, by the command."""

    def verify(classes, *flags):
        verifier = verifier_here(classes, *flags)
        verifier.verify({"mirrored, 2": ["--num_gpus", "2"]})
        return "\n".join(verifier.findings)

    return verify


@pytest.mark.slow
def test_the_worked_example_passes(verify_here, capsys):
    assert len(Path(next_letter.__file__).read_text().splitlines()) < 100
    assert not verify_here((next_letter.LetterSettings, next_letter.LetterTask), "--width", "8")
    table = capsys.readouterr().out
    assert re.search(r"\nmicro-batches of 16 +same( +close){3}\n", table)
    assert re.search(r"\nmirrored, 2( +same){5}\n", table)


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("dropout", r"differs first at step 1: loss.*\n.*without the example's key"),
        ("own_norm", r"step 1: .* of net/first/kernel.*\n.*over a replica's local batch"),
        ("mean", r"step 1: .*\n.*loss_l2 is averaged per replica"),
        ("augmentation", r"2: differs first at step 1: 'x' of .*\n.*Unkeyed augmentation"),
        ("metric_mean", r"step 1: m is .*\n.*m is averaged per replica"),
        ("eval_mean", r"at evaluation: .*\n.*loss_l2 is averaged per replica"),
    ],
)
@pytest.mark.slow
def test_planted_faults_are_caught_and_explained(fault, finding, verify_here):
    # Its batch is one micro-batch, which the verifier must cut up.
    findings = verify_here((faulty.FaultySettings, faulty.load_task()), "--fault", fault)
    assert re.search(finding, findings), findings


@pytest.mark.slow
def test_stock_batch_norm_passes_with_its_micro_batch_size(verify_here, capsys):
    assert not verify_here((faulty.FaultySettings, faulty.load_task()), "--fault", "batch_norm")
    assert "their size is part of the recipe" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("function", "sentence"),
    [
        (tf.exp, "Every op is known to be portable.\n"),
        (tf.math.rsqrt, "Every op is known to be portable, but for Rsqrt, RsqrtGrad."),
        (tf.math.lgamma, "These ops are not known to be portable: Digamma, Lgamma."),
    ],
)
def test_ops_that_may_not_be_portable_are_named(function, sentence, verifier_here, capsys):
    classes = toy(lambda model, batch: function(batch["x"] + model.w), source(x=[1.0, 2.0]))
    verifier = verifier_here(classes, "-te 4")
    verifier.verify_ops()
    assert sentence in capsys.readouterr().out


@pytest.mark.parametrize("taken", [0, 3])
def test_a_layout_that_ends_too_soon_differs(taken, monkeypatch, tmp_path):
    def run_of(module, flags, folder, threads):
        folder.mkdir()
        step = {"examples": [{"id": 0}, {"id": 1}], "figures": {}, "weights": {}}
        steps = dict.fromkeys(range(1, 1 + (4 if "--keep_checkpoints" in flags else taken)), step)
        header = {"batch_size": 2, "micro_batch_size": 1, "dtype": "fp32"}
        return runs.Run(folder, 0, "", header, steps, None)

    monkeypatch.setattr(runs, "run", run_of)
    monkeypatch.setattr(runs, "rewind", lambda *_: None)
    verifier = Verifier("model", [], 4, tmp_path)
    verifier.verify({"two": []})
    assert [finding.splitlines()[0] for finding in verifier.findings] == [
        *["micro-batches of 2: differs first at step 1: only one run took it."] * (not taken),
        f"two: differs first at step {taken + 1}: only one run took it.",
        f"two, resumed: differs first at step {max(taken + 1, 3)}: only one run took it.",
    ]


@pytest.mark.slow
def test_a_difference_ends_the_command_with_status_1():
    flags = "--strategies= tests.verify.faulty --fault mean --micro_batch_size 3"
    done = processes.finish(*VERIFY, flags)
    assert done.status == 1, done.output
    assert re.search("micro-batches of 6 +same +DIFFERS", done.output)
    assert re.search("inter-op threads 1 and 8( +same){4}", done.output)


@pytest.mark.slow
def test_a_result_that_depends_on_the_threads_is_caught():
    flags = "--strategies= tests.verify.faulty --fault threads --micro_batch_size 3"
    done = processes.finish(*VERIFY, flags)
    assert done.status == 1, done.output
    assert re.search("inter-op threads 1 and 8 +same +DIFFERS", done.output)
    assert re.search("threads 8: differs first at step 1.*\n.*order in which ops run", done.output)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("official.mnist --num_gpus=2", "chooses --num_gpus itself"),
        ("official.mnist --bogus", "Unknown command line flag 'bogus'"),
        ("--replicas 1 official.mnist", "2 or more"),
        ("official.nothing", "No module named official.nothing"),
        ("this", "took 0 steps"),
    ],
)
def test_a_wrong_command_gets_a_message(arguments, message):
    done = processes.finish(*VERIFY, arguments)
    assert (done.status, message in done.output) == (2, True), done.output
    assert "Traceback" not in done.output
