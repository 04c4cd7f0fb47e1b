"""A U-Net that segments images of any size."""

# This keeps the names of Samestep's earlier releases working. A copy of the folder can delete it.
import official.compat  # noqa: F401
