"""Trains, evaluates, runs or exports DETR. See --help."""

from official.command import cli

from .settings import DetrSettings


def load_task() -> type:
    from .task import DetrTask  # This imports TensorFlow, which --help need not wait for.

    return DetrTask


if __name__ == "__main__":
    cli.main(DetrSettings, load_task)
