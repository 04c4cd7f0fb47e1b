"""What a run writes and prints. Nothing here knows of tasks or of training."""
