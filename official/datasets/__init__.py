"""The order of examples, the input pipeline, and readers that more than one model needs."""
