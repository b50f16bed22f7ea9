"""Where spendgate keeps what outlives a run."""

import os
from pathlib import Path


def state_folder() -> Path:
    """`$XDG_STATE_HOME/spendgate`, by default under `~/.local/state`. It may not exist yet."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state").absolute() / "spendgate"
