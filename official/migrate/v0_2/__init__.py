"""How 0.2.0 chose and labelled files. Runs that it stored must go on finding the same examples.

So this is frozen, with its faults. The readers to use and to fix are in `datasets/formats/`.
"""
