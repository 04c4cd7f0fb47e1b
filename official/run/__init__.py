"""What a run knows of its data: the manifest, and the examples that follow from it."""
