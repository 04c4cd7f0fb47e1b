"""Turns a task's forward pass into graphs that every replica can run."""
