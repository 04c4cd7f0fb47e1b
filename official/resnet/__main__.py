"""Trains, evaluates, runs or exports a ResNet. See --help."""

from official.command import cli

from .settings import ResNetSettings


def load_task() -> type:
    from .task import ResNetTask  # This imports TensorFlow, which --help need not wait for.

    return ResNetTask


if __name__ == "__main__":
    cli.main(ResNetSettings, load_task)
