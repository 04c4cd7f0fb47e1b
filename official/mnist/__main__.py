"""Trains, evaluates, runs or exports the MNIST model. See --help."""

from official.command import cli

from .settings import MnistSettings


def load_task() -> type:
    from .task import MnistTask  # This imports TensorFlow, which --help need not wait for.

    return MnistTask


if __name__ == "__main__":
    cli.main(MnistSettings, load_task)
