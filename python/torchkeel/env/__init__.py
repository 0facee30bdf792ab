"""A record of the environment for experiment logs. See docs/reference/cli.md."""

from torchkeel.env._compare import Change, SnapshotError, diff, load
from torchkeel.env._snapshot import VARIABLES, snapshot

__all__ = ["VARIABLES", "Change", "SnapshotError", "diff", "load", "snapshot"]
