"""How a worker gets from its start to its loop, and back.

A worker's parent is the user's process that started it. The driver is the chief's parent. On one
machine the two are the same. In a cluster, each other parent only gets the results.
"""

import dataclasses
import functools
import os
import socket
from pathlib import Path
from typing import Any

from official.command import agreement, hardware, tuning
from official.command.reporting import Hardware
from official.command.worker import in_process_group
from official.distribute import self_check
from official.distribute.layout import Layout, choose_layout
from official.distribute.process_group import ProcessGroup
from official.errors import UserError
from official.keras_fit.commands import Commands
from official.keras_fit.connection import Connection
from official.keras_fit.own_rows import OwnRows
from official.keras_fit.settings import FitSettings
from official.keras_fit.worker_loop import WorkerLoop
from official.outputs.console import Console

_check_step_once = functools.cache(self_check.check_step)  # The workers serve many calls.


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

    def work(process_group: ProcessGroup) -> dict[str, Any]:
        setup = first
        while True:
            _work(parent, setup, process_group)
            try:
                with process_group.watchdog.patient(forever=True):
                    setup = parent.receive()
            except OSError:
                return {}
            if setup.get("verb") == "fail":  # The call has ended by a stop, or failed afterwards.
                return {}

    in_process_group(work, settings, layout)


def _work(parent: Connection, setup: dict[str, Any], process_group: ProcessGroup) -> None:
    console = Console()
    console.muted = not process_group.is_chief
    console.begin("")
    agreement.check_versions(process_group)
    own = FitSettings.create(setup["flags"])
    shared = {
        "the call": setup["call"],
        "the sources' lengths": setup["lengths"],
        "deterministic": own.deterministic,
        "portable": own.portable,
        "fp16_compression": own.fp16_compression,
    }
    agreement.check_same(process_group, shared, "Run the same script on every worker.")
    if own.deterministic:
        hardware.check_same(process_group, own)
    _check_step_once(process_group, own.deterministic, own.fp16_compression)

    # Meet the driver.
    invitation = process_group.gather(setup["invitation"])[0]
    is_own = process_group.is_chief or not invitation
    driver = process_group.together(
        lambda: parent if is_own else _connect(process_group, *invitation)
    )
    used = Hardware.of(process_group, own)
    driver.send(replicas=process_group.replica_ids, hardware=used._asdict())
    own_rows = OwnRows(setup["sources"], process_group.replica_ids, own.read_threads)
    commands = Commands(driver, process_group, own_rows)
    settings = FitSettings.create(commands.next()["flags"])
    loop = WorkerLoop(settings, commands, process_group, script=None if is_own else parent)
    with process_group.watchdog.stopping_gracefully():
        loop.run()


def _connect(process_group: ProcessGroup, host: str, port: int, token: str) -> Connection:
    try:
        stream = socket.create_connection((host, port), process_group.watchdog.timeout / 2)
        stream.sendall(token.encode())
    except OSError as error:
        raise UserError(
            f"Cannot reach the chief's script at {host}:{port} ({error}).",
            advice="Open two ports in a row in the firewall, and name the first as heartbeat_port.",
        ) from None
    return Connection(stream)
