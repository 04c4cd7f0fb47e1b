"""Puts deterministic runs through signals, full disks and changes of layout."""
