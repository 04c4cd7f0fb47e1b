"""The rules, by kind of op. Importing a module registers its own."""

from official.splitting.rules import arithmetic, lists, movement, networks  # noqa: F401
