"""A U-Net that segments images of any size."""

import official.compat  # noqa: F401 (It keeps the names of earlier releases working.)
