"""DETR: object detection as the prediction of a set (Carion et al. 2020)."""

import official.compat  # noqa: F401 (It keeps the names of earlier releases working.)
