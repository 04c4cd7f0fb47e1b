"""Predicts with a trained model and exports it, both from the task's `Serving`."""
