"""ResNets for CIFAR and ImageNet, and for fine-tuning on your own images."""

# This keeps the names of Samestep's earlier releases working. A copy of the folder can delete it.
import official.compat  # noqa: F401
