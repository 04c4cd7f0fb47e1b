"""Training speed across models, strategies and worker counts, beside the peers."""
