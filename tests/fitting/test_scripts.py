"""Whole scripts: under each launcher, across a kill, and in the verifier."""

import contextlib
import functools
import json
import os
import re
import sys
from pathlib import Path

import keras
import pytest

from tests.support import ROOT, processes
from tests.support.processes import PYTHON

pytestmark = pytest.mark.slow
SCRIPT = ROOT / "tests/fitting/script.py"


def command(**arguments):
    return PYTHON, SCRIPT, json.dumps(arguments, separators=(",", ":"))


def seen_in(*finished):
    assert all(process.status == 0 for process in finished), [p.output for p in finished]
    lines = [line for p in finished for line in re.findall("SEEN (.*)", p.output)]
    return [json.loads(line) for line in lines]


@functools.cache
def alone():
    [(seen, calls)] = seen_in(processes.finish(*command(also_infers=True), timeout=900))
    assert calls == [0, 1]
    return seen


def assert_as_alone(scripts):
    """Every script has the chief's result, and one has run the callbacks."""
    assert [seen for seen, _ in scripts] == [{key: alone()[key] for key in scripts[0][0]}] * 2
    assert sorted(calls for _, calls in scripts) == [[], [0, 1]]


def test_under_tf_config():
    cluster = {"worker": processes.free_addresses(2)}
    with contextlib.ExitStack() as stack:
        scripts = []
        for index in range(2):
            config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            env = {"TF_CONFIG": json.dumps(config)}
            scripts.append(
                stack.enter_context(processes.Process(*command(also_infers=True), env=env))
            )
        assert_as_alone(seen_in(*(script.finish() for script in scripts)))


def test_under_horovodrun():
    processes.require_horovod()
    horovodrun = Path(sys.executable).with_name("horovodrun")
    assert_as_alone(seen_in(processes.finish(horovodrun, "--gloo -np 2", *command())))


def test_under_mpirun_with_two_calls():
    processes.require_horovod(mpi=True)
    mpirun = "mpirun --allow-run-as-root --oversubscribe -np 2 --mca btl self,vader"
    assert_as_alone(seen_in(processes.finish(mpirun, *command(also_infers=True))))


def test_a_killed_worker_ends_the_call_and_another_layout_resumes():
    run = {"model_dir": "run", "checkpoint_every_steps": 2}
    killed = processes.finish(*command(kill_at=3, num_workers=2, **run), timeout=900)
    assert re.search(r"RunError: Worker \d .*(killed|died)", killed.output), killed.output
    [(seen, _)] = seen_in(processes.finish(*command(num_gpus=3, **run), timeout=900))
    assert seen == {key: alone()[key] for key in seen}


def test_portable_bits_do_not_follow_the_instruction_set():
    def seen_with(limit):
        env = {"ONEDNN_MAX_CPU_ISA": limit}
        [(seen, _)] = seen_in(processes.finish(*command(portable=True), env=env))
        return seen

    assert seen_with("SSE41") == seen_with("ALL")


def test_the_verifier_checks_a_script():
    verify = PYTHON, "-m official.verify --steps 4 --strategies mirrored"
    done = processes.finish(*verify, SCRIPT, timeout=900)
    assert done.status == 0, done.output
    assert re.search(r"\nmirrored, 2( +same){5}\n", done.output)


def test_keras_may_lie_outside_site_packages():
    Path("elsewhere").mkdir()
    Path("elsewhere/keras").symlink_to(Path(keras.__file__).parent)
    env = {"PYTHONPATH": os.pathsep.join([os.path.abspath("elsewhere"), str(ROOT)])}
    [(seen, _)] = seen_in(processes.finish(*command(num_gpus=2, model_dir="run"), env=env))
    assert seen == {key: alone()[key] for key in seen}
