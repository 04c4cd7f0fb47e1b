"""Utilities, under the names that tensorflow/models gives them."""

__path__ = __import__("pkgutil").extend_path(__path__, __name__)
