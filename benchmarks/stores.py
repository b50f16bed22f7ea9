"""Throw-away stores for `spendgate serve`."""

import tempfile

from benchmarks.lab import Lab


def sqlite(lab: Lab) -> str:
    return f"{tempfile.mkdtemp(dir=lab.folder)}/store.db"
