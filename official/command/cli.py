"""The command line of every model. TensorFlow is imported only once the flags are known good."""

import contextlib
import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from official import errors, files
from official.command import extras, process, resuming
from official.distribute import exits, launcher
from official.distribute.cluster import LAUNCHER_VARIABLE, Cluster
from official.distribute.layout import Layout
from official.distribute.ports import protection
from official.distribute.resolvers import find_cluster
from official.engine.observers.observer import Observer
from official.errors import UserError
from official.outputs.console import Console
from official.run import config, model_dir
from official.settings import flag_help, flags
from official.training.settings import Settings
from official.version import version

if TYPE_CHECKING:
    from official.training.task import Task

__all__ = ["main"]

TaskLoader = Callable[[], "type[Task[Any]]"]
_OWN_MODELS = [["-m", f"official.{model}"] for model in ("mnist", "resnet", "unet", "detr")]


def main(
    settings_class: type[Settings],
    load_task: TaskLoader,
    on_results: Callable[[dict[str, Any]], object] = lambda results: None,
    observers: Sequence[Observer] = (),
) -> NoReturn:
    """Runs the command in `sys.argv`, and exits.

    Args:
        settings_class: The model's flags.
        load_task: Imports and returns the model's task class. It is called after the flags are
            checked and the process is set up, so TensorFlow should first be imported there.
        on_results: Called in each worker with what the command wrote, such as `results.json`.
        observers: They watch the training loop in each worker. Their interface is internal.
    """

    def run_command() -> None:
        command = [sys.executable, *sys.orig_argv[1:]]
        if text := _help_or_version(settings_class, command):
            return print(text)
        process.collect_garbage_rarely()
        launcher.follow_launcher()
        exits.interrupt_on_stop_signals()
        try:
            given = flags.parse(settings_class, sys.argv[1:])
            verbose = given.get("verbose", False)
            if not verbose:
                command = process.starting_quietly(command)
            process.check_tensorflow_has_our_defaults(verbose)
            if results := run(settings_class, load_task, given, command, observers=observers):
                on_results(results)
        except KeyboardInterrupt:
            exits.abandon(errors.stopped_without_saving())
        except process.NeedsRestart as need:
            need.restart(command)

    process.open_closed_streams()
    exits.run_main(run_command)


def run(
    settings_class: type[Settings],
    load_task: TaskLoader,
    given: Mapping[str, Any],
    command: list[str],
    fresh: bool = False,
    observers: Sequence[Observer] = (),
) -> dict[str, Any] | None:
    """Does what the flags say, here or in local workers. Returns the results of a job done here.

    Args:
        settings_class: The model's flags.
        load_task: As for `main`.
        given: The flags that the user gave, and no others.
        command: What starts a local worker.
        fresh: Starts even a lone worker anew, so that this process's TensorFlow is left alone.
        observers: As for `main`.
    """
    console = Console()
    files.forget_listings()

    # Decide who computes.
    given = _with_absolute_paths(settings_class, given)
    settings = _local_settings(settings_class, given)
    layout = settings.choose_layout()
    if layout.cluster.size == 1:  # Else the others would wait for a worker that leaves here.
        extras.check_installed(settings)
    if settings.mode in ("predict", "export", "inspect"):  # These take one device.
        if layout.cluster.index:
            return None
        converts = settings.export_format != "saved_model"
        if converts:  # Other runtimes compute in fp32, as the check of the export then must.
            given |= {"dtype": "fp32"}
        if settings.mode == "export":  # What runs it will not be held to our kernels.
            given |= {"portable": False}
        on_cpu = settings.num_gpus == 0 or settings.mode == "inspect" or converts
        layout = Layout("one_device", 0 if on_cpu else None)
        given |= {"all_reduce_alg": None, "num_packs": 1}
        settings = _local_settings(settings_class, given)

    # Either start the workers,
    is_alone = layout.cluster == Cluster()
    wants_launcher = settings.max_restarts or (fresh and is_alone)
    has_launcher = LAUNCHER_VARIABLE in os.environ
    if layout.workers_to_start or (wants_launcher and not has_launcher):
        _launch(settings, layout, command)
        return None

    # or be one.
    if layout.cluster.is_elastic and not settings.model_dir:
        raise UserError(
            "Elastic Horovod needs a --model_dir that every host shares.", advice="Give one."
        )
    process.check_nothing_came_early(settings)
    os.environ.update(process.environment(settings, layout))
    console.adopt(settings_class.__module__)
    if not settings.verbose:
        process.load_tensorflow_quietly()
    with contextlib.nullcontext() if settings.verbose else process.loading_quietly():
        task_class = load_task()
        from official.command import worker
    console.adopt(task_class.__module__)
    try:
        return worker.work(task_class, settings, given, layout, console, command, observers)
    finally:
        files.forget_listings()


def _help_or_version(settings_class: type[Settings], command: list[str]) -> str | None:
    """The text that the command asks for in place of a run."""
    arguments = sys.argv[1:]
    if flag_help.HELP_FLAGS.intersection(arguments):
        program = command[1 : len(command) - len(arguments)]  # Such as `-m official.mnist`.
        return flag_help.text(settings_class, shlex.join(["python", *program]))
    if "--version" in arguments and "version" not in settings_class.about():
        return f"Samestep {version()}"
    return None


def _launch(settings: Settings, layout: Layout, command: list[str]) -> None:
    if layout.cluster.size > 1:
        raise UserError(
            f"--max_restarts needs the local launcher, but {layout.cluster.origin} started this "
            "worker.",
            advice="Let that restart the job.",
        )
    if not settings.model_dir:  # Every start must find the same run.
        command = [*command, "--model_dir", str(model_dir.new_name(settings.model))]
    environment = process.environment(settings, layout)
    # Our own models only download. A tracker, or a user's task, may speak any protocol, and a
    # bucket is too much traffic for a proxy.
    has_bucket = any(map(files.in_bucket, vars(settings).values()))
    only_downloads = command[1:3] in _OWN_MODELS and not (settings.tracker or has_bucket)
    ways = protection.ways_to_try(settings.port_protection, needs_whole_network=not only_downloads)
    timeout, max_restarts = settings.peer_timeout, settings.max_restarts
    launcher.launch(command, layout, timeout, max_restarts, environment, ways)


def _with_absolute_paths(
    settings_class: type[Settings], given: Mapping[str, Any]
) -> dict[str, Any]:
    """A run remembers its paths, and may be resumed from another folder."""
    paths = {name for name, about in settings_class.about().items() if about.is_path}
    pretrained = given.get("pretrained") or ""
    if os.path.exists(pretrained) or files.in_bucket(pretrained):  # Else it is a Hugging Face name.
        paths.add("pretrained")
    absolute = {name: files.absolute(given[name]) for name in paths if given.get(name)}
    return {**given, **absolute}


def _local_settings(settings_class: type[Settings], given: Mapping[str, Any]) -> Settings:
    """The settings as this host sees them. In a cluster the chief's folder has the last word."""
    try:
        run_config = config.read(given.get("model_dir"), settings_class.model)
        return resuming.resolve(settings_class, given, run_config)
    except UserError:
        cluster = find_cluster(given.get("worker_hosts", ()), given.get("task_index"))
        if cluster is None or cluster.size == 1:
            raise
        # The chief will tell all, so that none waits for it in vain.
        return settings_class.create(given)
