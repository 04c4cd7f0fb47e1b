"""Clusters, devices, strategies and the local launcher. Nothing here knows of training."""
