"""A run's journal: each hold and settlement, appended to a file in the state folder and never synced.

It outlives a killed process but not a restarted machine. It gives the exact spend where the ledger gives only a bound.
"""

import fcntl
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from spendgate.budgets.durations import seconds_since_boot
from spendgate.budgets.folders import state_folder
from spendgate.budgets.records import Entry
from spendgate.ledger.facts import RunFacts

FORMAT = 1
KEPT_DAYS = 7  # That of a dead run, if nothing goes on from its ledger.


class _Record(msgspec.Struct, tag=True, array_like=True):
    """One line of JSON."""


class Began(_Record):
    format: int
    boot: str


class LedgerCopy(_Record):
    """The ledger as the run wrote it, at its start or after a raise."""

    data: bytes


class FactsChanged(_Record):
    facts: RunFacts


class CallHeld(_Record):
    call: int
    worst: Entry


class CallEnded(_Record):
    call: int
    entry: Entry


_encode = msgspec.json.Encoder().encode


class Journal:
    """Locked for as long as its run, or that run's watchdog, lives. Not thread-safe."""

    def __init__(self, run_id: str) -> None:
        self._path = _folder() / run_id
        self._path.parent.mkdir(exist_ok=True)
        _remove_old()
        self.descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        fcntl.flock(self.descriptor, fcntl.LOCK_EX)
        self._is_whole = True
        self.write(Began(FORMAT, _boot()))

    def write(self, record: _Record) -> None:
        """If that fails, the journal is emptied, as one with a gap would understate the spend."""
        if self._is_whole:
            line = _encode(record) + b"\n"
            try:
                self._is_whole = os.write(self.descriptor, line) == len(line)
            except OSError:
                self._is_whole = False
            if not self._is_whole:
                os.ftruncate(self.descriptor, 0)

    def close(self, *, remove: bool) -> None:
        self._is_whole = False
        if remove:
            remove_journal(self._path.name)
        os.close(self.descriptor)


class Replay(NamedTuple):
    """What a dead run's journal says."""

    ledger: bytes
    facts: RunFacts
    entries: list[Entry]  # In the ledger's order. Calls that were in flight come last, at their worst case.


def read_journal(run_id: str) -> Replay | None:
    """None unless that run has a journal here, is dead, and ran since the machine last started."""
    if re.fullmatch(r"[\w-]+", run_id):  # It comes from a file that anybody may have edited.
        with suppress(OSError), open(_folder() / run_id, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return replay(file.read())
    return None


def replay(data: bytes) -> Replay | None:
    decoder = msgspec.json.Decoder(Began | LedgerCopy | FactsChanged | CallHeld | CallEnded)
    try:  # A last line that was cut off is for a call that was not sent, or one that stays at its worst case.
        records = decoder.decode_lines(data[: data.rfind(b"\n") + 1])
    except msgspec.DecodeError:
        return None
    ledger, facts, ended, in_flight = b"", RunFacts(), [], {}
    for record in records:
        match record:
            case LedgerCopy():
                ledger = record.data
            case FactsChanged():
                facts = record.facts
            case CallHeld():
                in_flight[record.call] = record.worst
            case CallEnded():
                in_flight.pop(record.call, None)
                ended += [record.entry] * (record.entry.state != "unsent")
    is_usable = ledger and records[0] == Began(FORMAT, _boot())
    return Replay(ledger, facts, [*ended, *in_flight.values()]) if is_usable else None


def remove_journal(run_id: str) -> None:
    with suppress(OSError):
        (_folder() / run_id).unlink()


def _remove_old() -> None:
    for path in _folder().iterdir():
        with suppress(OSError), path.open("rb") as file:
            if time.time() - os.fstat(file.fileno()).st_mtime > KEPT_DAYS * 86_400:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()


def _boot() -> str:
    """Changes when the machine restarts, which loses what was not synced."""
    if sys.platform == "linux":
        with suppress(OSError):
            return Path("/proc/sys/kernel/random/boot_id").read_text()
    return str(round((time.time() - seconds_since_boot()) / 10))


def _folder() -> Path:
    return state_folder() / "journals"
