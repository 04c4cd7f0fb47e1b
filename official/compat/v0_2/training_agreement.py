"""`official.training.agreement` is now `official.command.agreement`."""

from collections.abc import Mapping
from typing import Any

from official.command import agreement
from official.command.agreement import changed_versions, shared_flags, versions
from official.distribute.team import Team

__all__ = ["changed_versions", "check_same", "shared_flags", "versions"]


def check_same(team: Team, ours: Mapping[str, Any], mend: str) -> None:
    agreement.check_same(team, ours, mend)
