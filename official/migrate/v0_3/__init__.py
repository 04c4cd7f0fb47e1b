"""How 0.3.0 chose files, and how it stored a fit's variables and knew its data.

Runs that it stored must go on finding the same examples. So this is frozen, with its guesses. The
readers to use and to fix are in `datasets/formats/`.
"""
