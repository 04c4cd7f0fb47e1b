"""`--config`, `--flagfile`, the progress bar's length, and `--help`."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from official.engine.observers import standard
from official.engine.progress import Progress
from official.errors import UserError
from official.mnist.settings import MnistSettings
from official.settings import flags
from tests.support import ROOT, processes, run
from tests.support.processes import PYTHON
from tests.support.toy import ToySettings, regression, source, toy
from tests.test_docs import PAGES

TOY = toy(regression, source(x=np.arange(8)))


def stored_settings(folder):
    return json.loads(Path(folder, "config.json").read_text())["settings"]


def test_a_new_run_takes_anothers_settings_and_flags_win():
    first = run(TOY, "--model_dir first -lr 0.3 --seed 5 -te 2 --deterministic -ng 2")
    again = run(TOY, "--model_dir again --config first")
    assert (again["weights_sha256"], again["num_replicas"]) == (first["weights_sha256"], 1)
    run(TOY, "--model_dir other --config first/config.json --seed 6 --max_train_steps 1")
    run(TOY, "--model_dir other --config again")  # On resuming, the run's own settings win.
    assert (stored_settings("other")["seed"], stored_settings("other")["learning_rate"]) == (6, 0.3)


def test_a_config_of_nothing_or_of_another_model_is_refused():
    with pytest.raises(UserError, match=r"nowhere has no config\.json"):
        run(TOY, "--config nowhere")
    run(TOY, "--model_dir first")
    with pytest.raises(UserError, match="--config starts a new run"):
        run(TOY, "--config first --mode eval")
    with pytest.raises(UserError, match=r"run of mnist, not of toy\. Check --config"):
        run(TOY, "--config", ROOT / "tests/released/0.2.0/mnist/run")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_flag_file_as_editors_save_it(encoding, line_end):
    lines = [
        "# A comment",
        "--seed=3 ",
        "",
        "  --data_dir my données",
        "--noaugment",
        "--flagfile=b",
    ]
    Path("a").write_bytes(line_end.join(lines).encode(encoding))
    Path("b").write_text("// Another\n-bs\n7\n--train_epochs = 2\n")
    assert flags.parse(MnistSettings, ["--seed=1", "--flagfile", "a", "-te=9"]) == {
        "seed": 3,
        "data_dir": "my données",
        "augment": False,
        "batch_size": 7,
        "train_epochs": 9,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("--flagfile=./a", "includes itself"),
        ("--flagfile=b", "b cannot be read"),
        ("--sed=1", "sed"),
    ],
)
def test_a_bad_flag_file(content, message):
    Path("a").write_text(content)
    with pytest.raises(UserError, match=message):
        flags.parse(MnistSettings, ["--flagfile=a"])


@given(st.integers(1, 20), st.integers(1, 9), st.integers(0, 12), st.integers(0, 30))
def test_the_bar_ends_where_the_run_does(epoch_size, batch_size, done, max_steps):
    positions = [0]
    while positions[-1] < 3 * epoch_size:
        positions.append(positions[-1] + min(batch_size, epoch_size - positions[-1] % epoch_size))
    done = min(done, len(positions) - 1)
    settings = ToySettings(batch_size=batch_size, train_epochs=3, max_train_steps=max_steps)
    last = standard._last_position(settings, Progress(done, positions[done]), epoch_size)
    assert last == positions[min(max(max_steps, done), len(positions) - 1)]


def documented_commands():
    text = "\n".join(path.read_text() for path in [*PAGES, ROOT / "Makefile"])
    modules = re.findall(r"python -m ((?:official|benchmarks|examples|tests)\.[a-z_.]*[a-z])", text)
    return sorted({*modules, "examples.keras_gan", "examples.keras_unet", "utils.install_horovod"})


COMMANDS = [module for module in documented_commands() if module.startswith("official")]
TOOLS = [module for module in documented_commands() if module not in COMMANDS]
ASK_EACH_FOR_HELP = """
import contextlib, io, runpy, sys
for module in sys.argv[1:]:
    sys.argv[1:], status = ["--help"], 0
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        except SystemExit as end:
            status = end.code
    assert not status and "usage:" in output.getvalue(), (module, status, output.getvalue())
"""


@pytest.mark.slow
def test_every_example_and_tool_answers_help():
    """In one process, because most of them import TensorFlow first."""
    Path("ask.py").write_text(ASK_EACH_FOR_HELP)
    done = processes.finish(PYTHON, "ask.py", *TOOLS, timeout=120)
    assert done.status == 0, done.output
    assert list(Path().iterdir()) == [Path("ask.py")]


@pytest.mark.parametrize("module", COMMANDS)
def test_every_command_answers_help(module):
    done = processes.finish(PYTHON, "-m", module, "--help", timeout=120)
    assert done.status == 0 and "usage:" in done.output, done.output
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_script_starts_without_banners_on_every_worker():
    """Only those of the script's own first import, which nothing of ours precedes, may show."""
    Path("script.py").write_text(
        "import sys, tensorflow\n"
        "print('imported', file=sys.stderr)\n"
        "from official import api\n"
        "from examples.next_letter import LetterTask\n"
        "api.main(LetterTask)\n"
    )
    flags = "--width 4 --max_train_steps 0 -bs 512"
    done = processes.finish(PYTHON, "script.py --num_workers 2", flags)
    assert done.status == 0, done.output
    banner = r"WARNING|^[IWE]\d{4} "
    assert not re.search(banner, done.output.partition("imported")[2], re.MULTILINE), done.output


def test_what_keras_rarely_needs_is_imported_when_it_is_used():
    Path("script.py").write_text(
        """
import sys
from official import api
import keras, numpy as np
assert not {"matplotlib", "scipy.signal", "sklearn"} & set(sys.modules)
keras.visualization.plot_image_gallery(np.zeros([1, 8, 8, 3]), path="gallery.png")
import matplotlib.pyplot, scipy.signal, sklearn.base
assert issubclass(keras.wrappers.SKLearnClassifier, sklearn.base.BaseEstimator)
assert matplotlib.pyplot.__file__ and scipy.signal.__file__
"""
    )
    script = processes.finish(PYTHON, "script.py")
    assert script.status == 0, script.output
    assert Path("gallery.png").stat().st_size
