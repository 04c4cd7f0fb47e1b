"""Trains, evaluates, runs or exports a U-Net. See --help."""

from official.command import cli

from .settings import UNetSettings


def load_task() -> type:
    from .task import UNetTask  # This imports TensorFlow, which --help need not wait for.

    return UNetTask


if __name__ == "__main__":
    cli.main(UNetSettings, load_task)
