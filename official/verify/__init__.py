"""Runs any model in several layouts, and compares what each computed."""
