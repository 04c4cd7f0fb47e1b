"""What `--deterministic` and `--portable` change in TensorFlow, to get the same bits."""
