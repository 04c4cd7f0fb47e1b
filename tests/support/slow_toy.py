"""A model command that is slow enough to disturb, and tells what it is doing.

Files in its working folder make trouble: `hold-train` and `hold-eval` slow the reading of examples
to a crawl, `stuck` blocks one worker's reading for good, `slow-eval` slows worker 1's evaluation,
and `late-save` makes every save 5 seconds late.
"""

import dataclasses
import os
import sys
import time
from pathlib import Path

from official.command import cli
from official.distribute.resolvers import find_cluster
from official.settings import flags
from official.training.settings import Settings

FLAGS = "--deterministic --micro_batch_size 1 -bs 6 -lr 0.1 -te 4 --log_every_steps 1"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SlowSettings(Settings):
    """A slow toy"""

    model = "toy"


def load_task():
    import numpy as np
    import tensorflow as tf

    from official.run.checkpoints import Checkpoints
    from tests.support.toy import regression, source, toy

    given = flags.parse(SlowSettings, sys.argv[1:] if __name__ == "__main__" else [])
    cluster = find_cluster(given.get("worker_hosts", ()), given.get("task_index"))
    worker = cluster.index if cluster else 0

    def slowed(data, use):
        def wait(x):
            Path(f"{use}-{worker}").write_text(str(os.getpid()))
            while Path("stuck").exists() and worker == 1:
                time.sleep(0.1)
            slow = Path(f"hold-{use}").exists() or (Path(f"slow-{use}").exists() and worker == 1)
            time.sleep(0.25 if slow else 0)
            return x

        return data.map(
            lambda e, _: {"x": tf.reshape(tf.numpy_function(wait, [e["x"]], tf.float32), [])}
        )

    def late(*arguments, save=Checkpoints.save):
        if Path("late-save").exists():
            Path("late-save").unlink()
            time.sleep(5)
        save(*arguments)

    Checkpoints.save = late
    train, held = source(x=np.arange(200) % 17), source(x=np.arange(48))
    return toy(regression, slowed(train, "train"), slowed(held, "eval"))[1]


if __name__ == "__main__":
    cli.main(SlowSettings, load_task)
