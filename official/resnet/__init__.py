"""ResNets for CIFAR and ImageNet, and for fine-tuning on your own images."""

import official.compat  # noqa: F401 (It keeps the names of earlier releases working.)
