"""These of `official.verify.__main__` are now in `official.verify.trials`."""

from official.verify.trials import STRATEGIES, layouts

__all__ = ["STRATEGIES", "layouts"]
