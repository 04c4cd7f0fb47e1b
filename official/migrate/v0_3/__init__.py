"""What only the files of 0.3.0 need."""
