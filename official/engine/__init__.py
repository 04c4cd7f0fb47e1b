"""Trains and evaluates a task. Start at `loop.py`, which calls the graph of `step.py`."""
