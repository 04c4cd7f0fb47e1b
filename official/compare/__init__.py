"""Compares finished runs, or the speed of one model in each layout."""
