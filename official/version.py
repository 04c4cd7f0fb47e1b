"""The version of Samestep."""

import importlib.metadata


def version() -> str:
    """That of the installed package, or "checkout" if the code runs without being installed."""
    try:
        return importlib.metadata.version("samestep")
    except importlib.metadata.PackageNotFoundError:
        return "checkout"
