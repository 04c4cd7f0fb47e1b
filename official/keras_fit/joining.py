"""How a worker gets from its start to its loop, and back.

A worker's parent is the user's process that started it. The conductor is the chief's parent. On one
machine the two are the same. In a cluster, each other parent only gives its worker the model, and
gets the results.
"""

import os
import socket
import warnings
from pathlib import Path
from typing import Any

from official.command import agreement, hardware, tuning
from official.command.worker import in_team
from official.distribute import all_reduce, devices
from official.distribute.layout import Layout, choose_layout
from official.distribute.team import Team
from official.errors import UserError
from official.keras_fit import copying
from official.keras_fit.examination import Treatment
from official.keras_fit.link import Link
from official.keras_fit.orders import Orders
from official.keras_fit.settings import FitSettings
from official.keras_fit.task import KerasTask
from official.keras_fit.worker_loop import WorkerLoop
from official.outputs.console import Console


def serve(address: Path, layout: Layout) -> None:
    """Does one call's work after another, until the parent closes the link."""
    if layout.workers_to_start:  # The launcher has put this worker's place into the environment.
        layout = choose_layout(layout.strategy, layout.num_gpus)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(address))
        parent = Link(connection)
        parent.send(process=os.getpid(), workers=layout.cluster.size)
        first = parent.receive()
    except OSError:
        return  # The parent has met an error meanwhile, and reports it.
    settings = FitSettings.create(first["flags"])
    parallel_micro_batches = tuning.configure_tensorflow(settings, layout)

    def work(team: Team) -> dict[str, Any]:
        setup = first
        while True:
            _work(parent, setup, team, parallel_micro_batches)
            try:
                with team.watchdog.patient(forever=True):
                    setup = parent.receive()
            except OSError:
                return {}
            if setup.get("verb") == "fail":  # The call has ended by a stop, or failed afterwards.
                return {}

    in_team(work, settings, layout)


def _work(parent: Link, setup: dict[str, Any], team: Team, parallel: int) -> None:
    console = Console()
    console.muted = not team.is_chief
    console.begin("")
    if not team.is_chief:  # Keras would warn once for each worker.
        warnings.simplefilter("ignore")
    versions = agreement.versions() | {"Samestep's protocol": str(agreement.PROTOCOL)}
    agreement.check_same(team, versions, "Install the same versions everywhere.")
    own = FitSettings.create(setup["flags"])
    shared = {
        "the call": setup["call"],
        "deterministic": own.deterministic,
        "portable": own.portable,
    }
    agreement.check_same(team, shared, "Run the same script on every worker.")
    if own.deterministic:
        hardware.check_same(team, own)

    # Meet the conductor.
    invitation = team.gather(setup["invitation"])[0]
    is_own = team.is_chief or not invitation
    conductor = team.together(lambda: parent if is_own else _connect(team, *invitation))
    names = sorted(
        {n for part in team.gather(devices.product_names(team.device_type)) for n in part}
    )
    conductor.send(
        replicas=team.replica_ids,
        device_type=team.device_type,
        decides_bits=hardware.describe(own, team.device_type),
        hardware=f"on {', '.join(names)}; all-reduce: {all_reduce.name_of(team.strategy)}",
    )
    orders = Orders(conductor, team)
    begin = orders.next()

    # Copy the model. Only a parent's pickle is ever read.
    with team.watchdog.patient():
        if not is_own:
            parent.send(examples=begin["examples"])
        content = begin["model"] if is_own else parent.receive()["model"]
        with team.strategy.scope():
            model, variables = copying.load(content)
    shapes = {"the model's variables": str([tuple(variable.shape) for variable in variables])}
    if len({str(theirs) for theirs in team.gather(shapes)}) > 1:
        raise UserError(
            "The workers have built unlike models. Run the same script on every worker."
        )

    settings = FitSettings.create(begin["flags"])
    tasks = {
        purpose: KerasTask(settings, model, Treatment(**treatment))
        for purpose, treatment in begin["treatments"].items()
    }
    loop = WorkerLoop(tasks, variables, orders, team, parallel, begin["step"])
    with team.watchdog.stopping_gracefully():
        loop.run()
        if not is_own:
            with team.watchdog.patient():
                parent.send(values=loop.values(range(len(variables))), **loop.ending)


def _connect(team: Team, host: str, port: int, token: str) -> Link:
    try:
        connection = socket.create_connection((host, port), team.watchdog.timeout / 2)
        connection.sendall(token.encode())
    except OSError as error:
        raise UserError(
            f"Cannot reach the chief's script at {host}:{port} ({error}). Open two ports in a row "
            "in the firewall, and name the first as heartbeat_port."
        ) from None
    return Link(connection)
