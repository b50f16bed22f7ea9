"""A hard spending cap for AI agents, with a ledger that proves its own arithmetic."""

__version__ = "0.1.0"
