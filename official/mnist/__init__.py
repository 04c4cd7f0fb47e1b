"""A small convolutional network for handwritten digits."""

import official.compat  # noqa: F401 (It keeps the names of earlier releases working.)
