"""Whether `--portable` gives the same bits on other processors, real and emulated."""
