"""What watches the training loop: the history, the progress bar, the audit and the profiler."""
