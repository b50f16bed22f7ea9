"""How each run that is alive on this machine stands. A run's lock on its status file dies with its process."""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec

from spendgate.budgets.amounts import Amount, Limit, Limits
from spendgate.budgets.folders import state_folder
from spendgate.errors import StoreError
from spendgate.gate.budget import Budget, Left
from spendgate.gate.gate import GATE

_SIZE = 8192  # The file is rewritten in place with one write, padded so that nothing of the last one is left.
_INTERVAL_S = 0.4
_POSTS_PER_READING = 5  # Of named budgets, which others spend from too.


class Status(msgspec.Struct):
    run_id: str
    pid: int
    ledger: str
    started: float
    limits: Limits
    spent: Amount
    held: Amount
    left: list[Left]  # For each kind of limit, the tightest: the run's own, or that of a budget above it.
    stop_at_nano: int | None
    waiting: int
    waiting_at_cap: int
    needs_code: bool  # A process may leave its ancestry.


class StatusFile:
    def __init__(self, run_id: str, started: float, ledger: str, budget: Budget) -> None:
        self._path = _folder() / run_id
        self._started, self._ledger, self._budget = started, ledger, budget
        self.needs_code = False
        self._lock = threading.Lock()
        self._withdrawn = threading.Event()
        try:
            state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.parent.mkdir(exist_ok=True)
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        except OSError as error:
            raise unwritable_state(error) from error
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def start(self) -> None:
        self.post()
        threading.Thread(target=self._keep, name="spendgate-status", daemon=True).start()

    def status(self) -> Status:
        budget = self._budget
        with GATE.lock:
            waiting = GATE.waiting_under(budget)
            return Status(
                self._path.name,
                os.getpid(),
                self._ledger,
                self._started,
                budget.limits,
                budget.spent,
                budget.held,
                [left for limit in Limit if (left := budget.left(limit))],
                budget.stop_at_nano,
                len(waiting),
                sum(each.at_cap for each in waiting),
                self.needs_code,
            )

    def post(self) -> None:
        data = msgspec.json.encode(self.status()).ljust(_SIZE)
        with self._lock, suppress(OSError):  # Only `spendgate status` is the poorer for it.
            if not self._withdrawn.is_set():
                os.pwrite(self._descriptor, data, 0)

    def withdraw(self) -> None:
        with self._lock:
            self._withdrawn.set()
            with suppress(OSError):
                self._path.unlink()
            os.close(self._descriptor)

    def _keep(self) -> None:
        for number in count(1):
            if self._withdrawn.wait(_INTERVAL_S):
                return
            if number % _POSTS_PER_READING == 0:
                with suppress(StoreError):
                    GATE.refresh(self._budget)
            self.post()


def live_runs() -> Iterator[Status]:
    """Every live run, oldest first. Files that dead runs left behind are cleared away."""
    for path in sorted(_folder().glob("*")):
        with suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield msgspec.json.decode(file.read(), type=Status)
            else:
                if file.read(1):  # An empty one may be about to be locked.
                    path.unlink()
                    (state_folder() / "control" / path.name).unlink()


def unwritable_state(error: OSError) -> StoreError:
    return StoreError(f"cannot write to the state folder ({error}); set XDG_STATE_HOME to a folder that you can write")


def _folder() -> Path:
    return state_folder() / "live"
