"""The task contract, the step, the loop, evaluation, checkpoints, reporting and flags."""
