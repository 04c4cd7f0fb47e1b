"""A cluster from the variables that `srun` sets."""

import itertools
import math
import os
import re
from collections.abc import Mapping

import psutil

from official.distribute.cluster import Cluster
from official.distribute.resolvers import host_list, values
from official.errors import UserError

_TASKS = re.compile(r"(\d{1,9})(?:\(x(\d{1,9})\))?")  # "2(x3)" is 2 on each of 3 nodes.
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")
_ADVICE = "Start with srun, and leave its variables as they are."


def resolve(env: Mapping[str, str]) -> Cluster:
    try:
        nodes = _expand_nodes(env["SLURM_STEP_NODELIST"])
        tasks = _expand_tasks(env["SLURM_STEP_TASKS_PER_NODE"])
        if len(nodes) != len(tasks):
            raise UserError(
                f"SLURM_STEP_NODELIST has {len(nodes)} nodes, but SLURM_STEP_TASKS_PER_NODE has "
                f"{len(tasks)}.",
                advice=_ADVICE,
            )
        job_id = values.number(env, "SLURM_JOB_ID", below=2**32)
        # SLURM_PROCID would give the wrong host when tasks are dealt out to nodes in turn.
        node_id = values.number(env, "SLURM_NODEID", below=len(nodes))
        index = sum(tasks[:node_id]) + values.number(env, "SLURM_LOCALID", below=tasks[node_id])
    except KeyError as error:
        raise UserError(
            f"Slurm's environment is incomplete ({error}).", advice="Start with srun."
        ) from None
    # Jobs that share a node must not share ports, and all stay below the ephemeral range.
    first_port = 12000 + job_id % 1000 * 16
    addresses = [
        f"{node}:{first_port + slot}"
        for node, count in zip(nodes, tasks, strict=True)
        for slot in range(count)
    ]
    return host_list.resolve("Slurm", addresses, index, "SLURM_LOCALID")


def is_in_terminal(env: Mapping[str, str]) -> bool:
    """Whether this was typed into the shell of `srun --pty`, so that no other task runs it."""
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID", "0") != "0":
        return False
    try:
        task = psutil.Process(values.number(env, "SLURM_TASK_PID"))
        # The tasks of an `srun` that is typed there inherit the variable, but not the terminal.
        return task.pid != os.getpid() and task.terminal() is not None
    except (KeyError, psutil.Error):
        return True


def _expand_tasks(notation: str) -> list[int]:
    """Returns the number of tasks on each node: "1,2(x3)" is 1, 2, 2 and 2."""
    name = "SLURM_STEP_TASKS_PER_NODE"
    groups = []
    for part in notation.split(","):
        match = _TASKS.fullmatch(part.strip())
        if not match or int(match[1]) == 0:
            raise UserError(
                f"{name} has {values.quoted(part)}, not such as 2 or 2(x3).", advice=_ADVICE
            )
        groups.append((int(match[1]), int(match[2] or 1)))
    values.check_count(name, sum(count * repeats for count, repeats in groups), "workers")
    return [count for count, repeats in groups for _ in range(repeats)]


def _expand_nodes(notation: str) -> list[str]:
    """Expands Slurm's notation: "n[08-09],gpu3" is n08, n09 and gpu3."""
    names: list[str] = []
    for pattern in re.findall(r"(?:\[[^\[\]]*\]|[^,])+", notation):
        parts = re.split(r"\[([^\[\]]*)\]", pattern)  # Text and ranges alternate.
        choices = []
        for position, part in enumerate(parts):
            choices.append(_expand_ranges(part) if position % 2 else [part])
            count = len(names) + math.prod(map(len, choices))
            values.check_count("SLURM_STEP_NODELIST", count, "nodes")
            if sum(len(choice[0]) for choice in choices) > host_list.MAX_HOST_LENGTH:
                raise _bad_nodes(pattern)
        names += map("".join, itertools.product(*choices))
    return names


def _expand_ranges(ranges: str) -> list[str]:
    """Returns "08", "09" and "11" for "08-09,11"."""
    numbers: list[str] = []
    for part in ranges.split(","):
        match = _RANGE.fullmatch(part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise _bad_nodes(part)
        values.check_count("SLURM_STEP_NODELIST", len(numbers) + len(span), "nodes")
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _bad_nodes(part: str) -> UserError:
    return UserError(
        f"SLURM_STEP_NODELIST has {values.quoted(part)}, which names no node.", advice=_ADVICE
    )
