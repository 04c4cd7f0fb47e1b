"""The watch over one worker's GPUs, and the patience with cards that must compile kernels."""

import queue
import time

import pytest
import tensorflow as tf

from official.command import worker
from official.distribute import assembly, exits
from official.distribute.cluster import Cluster
from official.distribute.layout import Layout
from official.distribute.process_group import ProcessGroup
from official.distribute.watchdog import Watchdog


@pytest.fixture
def endings(monkeypatch):
    errors = queue.SimpleQueue()
    monkeypatch.setattr(exits, "abandon", errors.put)
    return errors


def on_two_gpus(watchdog, monkeypatch):
    monkeypatch.setattr(ProcessGroup, "device_type", "GPU")
    assembly.assemble(
        lambda: tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), Cluster(), watchdog
    )


def test_mirrored_gpus_that_wait_for_ever_end_the_run_and_other_work_does_not(endings, monkeypatch):
    watchdog = Watchdog(timeout=1)
    on_two_gpus(watchdog, monkeypatch)
    time.sleep(2.5)
    assert endings.empty()
    with watchdog.waiting():
        assert "step is stuck: nothing has advanced for 1 s" in str(endings.get(timeout=30))
        watchdog.finish()


@pytest.mark.parametrize(("capability", "is_patient"), [((9, 0), False), ((12, 0), True)])
def test_a_card_without_kernels_gets_a_warning_and_an_hour(
    capability, is_patient, endings, monkeypatch, caplog
):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["a card"])
    details = {"compute_capability": capability}
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda card: details)
    built = {"cuda_compute_capabilities": ["sm_60", "sm_89", "compute_90"]}
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: built)

    watchdog = Watchdog(1, worker._slow_start(Layout("mirrored", 2)))
    assert ("30 minutes or more" in caplog.text) == is_patient
    assert watchdog.seconds_to_join == (3600 if is_patient else 1)
    watchdog.watch_devices()
    with watchdog.waiting():
        time.sleep(3.5)
        watchdog.finish()
    assert endings.empty() == is_patient
