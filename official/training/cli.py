"""The command line of every model. TensorFlow is imported only once the flags are known good."""

import atexit
import contextlib
import gc
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from official.distribute import exits, launcher
from official.distribute.cluster import LAUNCHER_VARIABLE, Cluster, find_cluster
from official.distribute.layout import Layout, check_all_reduce, choose_layout
from official.errors import RunError, Stopped, UserError
from official.training import flags, model_dir
from official.training.console import Console
from official.training.settings import Settings

if TYPE_CHECKING:
    from official.training.task import Task

READ_AT_IMPORT = {"TF_ENABLE_ONEDNN_OPTS": "1"}  # Our defaults that change TensorFlow's results.
TaskLoader = Callable[[], "type[Task[Any]]"]


def main(
    settings_class: type[Settings],
    load_task: TaskLoader,
    on_results: Callable[[dict[str, Any]], object] = lambda results: None,
) -> NoReturn:
    """Runs the command in `sys.argv` and exits. `load_task` imports the model's task class."""
    command = [sys.executable, *sys.orig_argv[1:]]
    if flags.HELP_FLAGS & set(sys.argv[1:]):
        program = ["python", *command[1 : len(command) - len(sys.argv) + 1]]
        print(flags.help_text(settings_class, shlex.join(program)))
        sys.exit(0)
    # Importing and tracing make millions of objects that stay. Python would scan them again and
    # again, and once more as it exits.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    launcher.follow_launcher()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        given = flags.parse(settings_class, sys.argv[1:])
        if "tensorflow" in sys.modules and not os.environ.keys() >= READ_AT_IMPORT.keys():
            # A one-file model has loaded it too early, and its bits would depend on who started it.
            sys.stdout.flush()
            os.execve(
                sys.executable, command, {"TF_CPP_MIN_LOG_LEVEL": "3"} | READ_AT_IMPORT | os.environ
            )
        if results := run(settings_class, load_task, given, command):
            on_results(results)
    except KeyboardInterrupt:
        exits.abandon(Stopped("Stopped. The last finished checkpoint is whole."))
    except RunError as error:
        if not error.already_shown:
            exits.announce(error)
        sys.exit(error.status)
    sys.exit(0)


def run(
    settings_class: type[Settings],
    load_task: TaskLoader,
    given: Mapping[str, Any],
    command: list[str],
    fresh: bool = False,
) -> dict[str, Any] | None:
    """Does what the `given` settings say. Local workers are started as `command`.

    With `fresh`, even a lone worker is, so that this process's TensorFlow is left alone.
    """
    screen = Console()
    given = _with_absolute_paths(settings_class, given)
    settings = _provisional_settings(settings_class, given)
    layout = choose_layout(
        settings.distribution_strategy,
        settings.num_gpus,
        settings.num_workers,
        settings.worker_hosts,
        settings.task_index,
    )
    check_all_reduce(layout.strategy, settings.all_reduce_alg, settings.num_packs)
    if settings.mode in ("predict", "export"):  # These take one device, whatever trained them.
        if layout.cluster.index:
            return None
        layout = Layout("one_device", 0 if settings.num_gpus == 0 else None)
        given |= {"all_reduce_alg": None, "num_packs": 1}
        settings = _provisional_settings(settings_class, given)
    needs_launcher = settings.max_restarts or (fresh and layout.cluster == Cluster())
    if layout.workers_to_start or (needs_launcher and LAUNCHER_VARIABLE not in os.environ):
        if layout.cluster.size > 1:
            raise UserError(
                f"--max_restarts needs the local launcher, but {layout.cluster.origin} started "
                "this worker. Let that restart the job."
            )
        if not settings.model_dir:  # Every start must find the same run.
            command = [*command, "--model_dir", str(model_dir.new_name(settings.model))]
        env = _environment(settings, layout)
        launcher.launch(command, layout, settings.peer_timeout, settings.max_restarts, env)
        return None
    if layout.cluster.is_elastic and not settings.model_dir:
        raise UserError("Elastic Horovod needs a --model_dir that every host shares. Give one.")
    os.environ.update(_environment(settings, layout))
    with _quietly(not settings.verbose):
        task_class = load_task()
        from official.training import worker
    return worker.work(task_class, settings, given, layout, screen, command)


def _with_absolute_paths(kind: type[Settings], given: Mapping[str, Any]) -> dict[str, Any]:
    """A run remembers its paths, and may be resumed from another folder."""
    paths = {name for name, about in kind.about().items() if about.is_path}
    if os.path.exists(given.get("pretrained") or ""):
        paths.add("pretrained")
    return {k: os.path.abspath(v) if k in paths and v else v for k, v in given.items()}


def _provisional_settings(kind: type[Settings], given: Mapping[str, Any]) -> Settings:
    """The settings as this host sees them. In a cluster the chief's folder has the last word."""
    try:
        return model_dir.resolve(
            kind, given, model_dir.read_config(given.get("model_dir"), kind.model)
        )
    except UserError:
        cluster = find_cluster(given.get("worker_hosts", ()), given.get("task_index"))
        if cluster is None or cluster.size == 1:
            raise
        return kind.create(given)  # The chief will tell all, so that none waits for it in vain.


def _environment(settings: Settings, layout: Layout) -> dict[str, str]:
    """Defaults that TensorFlow and Horovod read when they load. The user's own values win."""
    timeout = settings.peer_timeout
    defaults = {
        **READ_AT_IMPORT,
        "HOROVOD_CYCLE_TIME": "1",
        # Gloo's limit cannot name the peer, so it comes after the watchdog's. In an elastic job
        # it is how some ranks learn of a death, and a slow worker does not trip it.
        "HOROVOD_GLOO_TIMEOUT_SECONDS": str(
            int(min(timeout, 30) if layout.cluster.is_elastic else 20 * timeout)
        ),
        "HOROVOD_STALL_CHECK_DISABLE": "1",
    }
    if settings.profile_steps:
        defaults["HOROVOD_TIMELINE"] = "DYNAMIC"
    if not settings.verbose:
        defaults |= {
            "TF_CPP_MIN_LOG_LEVEL": "3",
            "GRPC_VERBOSITY": "NONE",
            "HOROVOD_LOG_LEVEL": "fatal",
        }
    chosen = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return chosen | {"KERAS_BACKEND": "tensorflow"}


@contextlib.contextmanager
def _quietly(enabled: bool) -> Iterator[None]:
    """Hides what C++ libraries write while they load, unless loading fails."""
    if not enabled:
        yield
        return
    original = os.dup(2)
    with tempfile.TemporaryFile() as noise:
        os.dup2(noise.fileno(), 2)
        try:
            yield
        except Exception:
            noise.seek(0)
            os.write(original, noise.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)
