"""Each write of each mode fails in turn. No earlier output may be the worse for it."""

import contextlib
import errno
import itertools
import json
import os
import resource
import shutil
import sys
from pathlib import Path

import h5py
import pytest
import tensorflow as tf
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

from official import files
from official.errors import UserError
from official.run import checkpoints
from tests.outputs.support import contents, write_inputs, writer
from tests.support import processes, run

COMMANDS = {
    "train": "--max_train_steps 4 --audit --profile_steps 3,3",
    "eval": "--mode eval",
    "predict": "--mode predict --inputs inputs",
    "export": "--mode export --export_dir disk/saved",
}


class Disk:
    """It fills at one of the operations below `disk`.

    Python does not see the writes of TensorFlow and safetensors. So the kernel's limit on a file's
    size is what fails a write, and it lets the first bytes through, as a full disk may.
    """

    def __init__(self):
        self.operations_left = None
        self.is_watching = False

    @contextlib.contextmanager
    def failing_at(self, operation):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if not self.is_watching:  # Python cannot remove such a hook.
            sys.addaudithook(self._notice)
            self.is_watching = True
        self.operations_left, self.failure = operation, None
        try:
            yield
        finally:
            self.operations_left = None
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def _notice(self, event, arguments):
        if self.operations_left is None or event not in ("open", "os.mkdir", "os.rename"):
            return
        path = str(arguments[0])
        only_reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_there = event == "os.mkdir" and os.path.isdir(path)
        if "disk" not in Path(path).parts or only_reads or is_there:
            return
        self.operations_left -= 1
        if self.operations_left == 0:
            self.failure = f"{event} {path}"
            if event != "open" and not path.endswith("/saved"):  # TensorFlow writes into that.
                raise OSError(errno.ENOSPC, "No space left on device")
            _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (16, hard))


DISK = Disk()


def assert_is_whole(path):
    match path.suffix:
        case ".json":
            json.loads(path.read_text())
        case ".jsonl":
            assert all(map(json.loads, path.read_text().splitlines()))
        case ".png":
            Image.open(path).load()
        case ".h5":
            h5py.File(path).close()
        case ".safetensors" if path.parent.name == "checkpoints":
            checkpoints.decode(path.read_bytes())
        case ".samestep":  # A record has 16 bytes around its event.
            events = RawEventFileLoader(str(path)).Load()
            assert sum(len(event) + 16 for event in events) == path.stat().st_size


def assert_is_kept(name, content, after):
    if name.parent.name == "checkpoints":
        assert any(path.parent == name.parent and path >= name for path in after)
    elif name.name != "model.weights.h5":  # The checkpoints have the same.
        namesakes = [now for path, now in after.items() if path.name == name.name]
        assert any(now.startswith(content) for now in namesakes), name


@pytest.mark.slow
@pytest.mark.parametrize("mode", COMMANDS)
def test_each_write_fails_in_turn(mode, capsys):
    write_inputs()
    run(writer(), "--model_dir disk/run -te 3 -lr 0.5 --max_train_steps 1 --audit")
    run(writer(), "--model_dir disk/run", COMMANDS["predict"])
    run(writer(), "--model_dir disk/run", COMMANDS["export"])
    run(writer(), "--model_dir disk/run --max_train_steps 2")
    shutil.copytree("disk", "as_it_was")
    before = contents("disk")

    refusals = 0
    for operation in itertools.count(1):
        capsys.readouterr()
        try:
            with DISK.failing_at(operation):
                run(writer(held_out=[3]), "--model_dir disk/run", COMMANDS[mode])
        except UserError as error:
            refusals += 1
            assert error.status == 2 and "\n" not in str(error), DISK.failure
            assert str(error).startswith("Could not write disk/"), DISK.failure
            assert files.PARTIAL not in str(error)
        else:
            assert DISK.failure is None, f"{DISK.failure} failed in silence"
            break
        assert capsys.readouterr().err == "", DISK.failure
        assert not list(Path("disk").rglob(f"{files.PARTIAL}*")), DISK.failure
        after = contents("disk")
        for name in after:
            assert_is_whole("disk" / name)
        for name, content in before.items():
            assert_is_kept(name, content, after)
        shutil.rmtree("disk")
        shutil.copytree("as_it_was", "disk")
    assert refusals >= {"train": 30, "eval": 5, "predict": 10, "export": 2}[mode]


def test_an_export_replaces_the_earlier_one():
    for step in (1, 2):
        classes = writer()
        run(classes, "--model_dir run -lr 0.5 --max_train_steps", step)
        run(writer(), "--model_dir run --mode export --export_dir saved")
        saved = tf.saved_model.load("saved")
        assert saved.serve([1.0])["w"] == classes[1].last.model.w
    assert sorted(os.listdir()) == ["run", "saved"]


@pytest.mark.slow
def test_keras_weights_that_do_not_fit_give_one_message():
    """HDF5's own writing would end in a segmentation fault. Only this file is above the limit."""
    script = (
        "import resource; from official.command import cli; from tests.outputs.support import *;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000));"
        "settings, task = writer(); del task.draw_example; cli.main(settings, lambda: task)"
    )
    Path("model.py").write_text(script)
    done = processes.finish(processes.PYTHON, "model.py --model_dir run")
    assert done.status == 2, done.output
    [message] = [line for line in done.output.splitlines() if line.startswith("Error")]
    assert message.startswith("Error: Could not write run/model.weights.h5: File too large.")
    assert "Traceback" not in done.output
