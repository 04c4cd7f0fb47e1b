"""The order of examples, the input pipeline, and readers that more than one model needs."""

import official.compat  # noqa: F401 (It keeps the names of earlier releases working.)
