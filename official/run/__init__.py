"""What a run keeps in its folder: the config, the manifest, checkpoints and results."""
