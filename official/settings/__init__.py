"""How a dataclass becomes a set of flags. The flags themselves are in `training.settings`."""
