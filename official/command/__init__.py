"""From the command line to a prepared run, and a function for each mode."""
