"""ResNets for CIFAR and ImageNet, and for fine-tuning on your own images."""
