"""How a worker gets from its start to its loop, and back.

A worker's parent is the user's process that started it. The driver is the chief's parent. On one
machine the two are the same. In a cluster, each other parent only gets the results.
"""

import dataclasses
import os
import socket
from pathlib import Path
from typing import Any

from official.command import agreement, hardware, tuning
from official.command.worker import in_team
from official.distribute import all_reduce, devices
from official.distribute.layout import Layout, choose_layout
from official.distribute.team import Team
from official.errors import UserError
from official.keras_fit.commands import Commands
from official.keras_fit.connection import Connection
from official.keras_fit.settings import FitSettings
from official.keras_fit.worker_loop import WorkerLoop
from official.outputs.console import Console


def serve(address: Path, layout: Layout) -> None:
    """Does one call's work after another, until the parent closes the connection."""
    if layout.workers_to_start:  # The launcher has put this worker's place into the environment.
        layout = choose_layout(layout.strategy, layout.num_gpus)
    stream = socket.socket(socket.AF_UNIX)
    try:
        stream.connect(str(address))
        parent = Connection(stream)
        parent.send(process=os.getpid(), workers=layout.cluster.size)
        first = parent.receive()
    except OSError:
        return  # The parent has met an error meanwhile, and reports it.
    settings = FitSettings.create(first["flags"])
    # A replica has few shards at a time, so the threads go to the ops, as for a batch of one.
    tuning.configure_tensorflow(dataclasses.replace(settings, batch_size=1), layout)

    def work(team: Team) -> dict[str, Any]:
        setup = first
        while True:
            _work(parent, setup, team)
            try:
                with team.watchdog.patient(forever=True):
                    setup = parent.receive()
            except OSError:
                return {}
            if setup.get("verb") == "fail":  # The call has ended by a stop, or failed afterwards.
                return {}

    in_team(work, settings, layout)


def _work(parent: Connection, setup: dict[str, Any], team: Team) -> None:
    console = Console()
    console.muted = not team.is_chief
    console.begin("")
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

    # Meet the driver.
    invitation = team.gather(setup["invitation"])[0]
    is_own = team.is_chief or not invitation
    driver = team.together(lambda: parent if is_own else _connect(team, *invitation))
    names = sorted(
        {n for part in team.gather(devices.product_names(team.device_type)) for n in part}
    )
    driver.send(
        replicas=team.replica_ids,
        device_type=team.device_type,
        decides_bits=hardware.describe(own, team.device_type),
        hardware=f"on {', '.join(names)}; all-reduce: {all_reduce.name_of(team.strategy)}",
    )
    commands = Commands(driver, team)
    settings = FitSettings.create(commands.next()["flags"])
    loop = WorkerLoop(settings, commands, team, script=None if is_own else parent)
    with team.watchdog.stopping_gracefully():
        loop.run()


def _connect(team: Team, host: str, port: int, token: str) -> Connection:
    try:
        stream = socket.create_connection((host, port), team.watchdog.timeout / 2)
        stream.sendall(token.encode())
    except OSError as error:
        raise UserError(
            f"Cannot reach the chief's script at {host}:{port} ({error}). Open two ports in a row "
            "in the firewall, and name the first as heartbeat_port."
        ) from None
    return Connection(stream)
