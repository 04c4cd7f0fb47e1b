"""Models to read before you write your own."""
