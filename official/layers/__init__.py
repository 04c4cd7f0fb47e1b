"""The few layers that must know the batch, so that its split does not change their result."""
