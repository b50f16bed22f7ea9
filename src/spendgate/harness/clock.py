"""The time as a run sees it."""

from datetime import UTC, datetime
from functools import partial
from typing import Protocol

from spendgate.budgets.durations import parse_duration


class Clock(Protocol):
    def now(self) -> datetime:
        """The time, with its zone."""


class SystemClock:
    now = staticmethod(partial(datetime.now, UTC))


class FakeClock:
    """A clock for tests, which moves only when it is told to."""

    def __init__(self, start: datetime = datetime(2026, 1, 1, tzinfo=UTC)) -> None:
        self._now = start

    def now(self) -> datetime:
        return self._now

    def advance(self, duration: object) -> None:
        self._now += parse_duration(duration)
