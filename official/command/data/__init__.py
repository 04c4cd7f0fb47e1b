"""Gives a command its data: what the task finds, checked against the run's manifest."""
