"""DETR: object detection as the prediction of a set (Carion et al. 2020)."""

# This keeps the names of Samestep's earlier releases working. A copy of the folder can delete it.
import official.compat  # noqa: F401
