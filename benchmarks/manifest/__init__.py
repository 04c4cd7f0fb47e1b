"""What it costs a run to know its data."""
