"""Readers of file formats, for any task. They know no model and no settings."""
