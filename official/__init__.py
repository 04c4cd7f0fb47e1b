"""Samestep: reference models that take the same training step on any hardware."""

__path__ = __import__("pkgutil").extend_path(__path__, __name__)
