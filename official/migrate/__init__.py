"""Gives a run of 0.2.0 or 0.3.0 the manifest that it lacks, by listing its data as they did."""
