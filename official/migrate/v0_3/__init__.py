"""How 0.3.0 chose files, and in which order it stored a fit's variables.

Runs that it stored must go on finding the same examples. So this is frozen, with its guesses. The
readers to use and to fix are in `datasets/formats/`.
"""
