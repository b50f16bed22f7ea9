"""The day, week or month in which a shared budget's spend is counted."""

from datetime import datetime, time, timedelta
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from spendgate.errors import StoreError, UsageError

Per = Literal["day", "week", "month"]


class Period(NamedTuple):
    start: int  # Seconds since the epoch.
    end: float
    resets: str | None  # `end` on the budget's own clock.


FOREVER = Period(0, float("inf"), None)


def period_at(now: float, per: Per | None, timezone: str) -> Period:
    """Periods run from local midnight, so a day can last 23 or 25 hours. Weeks start on Monday."""
    if per is None:
        return FOREVER
    zone = zone_named(timezone)
    first = datetime.fromtimestamp(now // 1, zone).date()
    if per == "day":
        following = first + timedelta(days=1)
    elif per == "week":
        first -= timedelta(days=first.weekday())
        following = first + timedelta(days=7)
    else:
        first = first.replace(day=1)
        following = (first + timedelta(days=31)).replace(day=1)
    start, end = (datetime.combine(day, time(), zone).timestamp() for day in (first, following))
    return Period(int(start), end, f"{following} 00:00 {timezone}")


def zone_named(timezone: str) -> ZoneInfo:
    """A stored budget's zone, which a machine with a newer list of zones may have set."""
    try:
        return ZoneInfo(timezone)
    except ZoneInfoNotFoundError:
        raise StoreError(
            f"a budget has the time zone {timezone!r}, which this machine does not know; "
            "run `pip install --upgrade tzdata`, or give that budget another --timezone"
        ) from None


def parse_timezone(text: str) -> str:
    """An IANA name, in its own spelling. `localtime` is not one: it differs between the machines that share a store."""
    zones = {name.lower(): name for name in available_timezones() - {"localtime"}}
    if (name := zones.get(text.strip().lower().replace(" ", "_"))) is None:
        raise UsageError(f"{text!r} is not a time zone; give an IANA name such as UTC, Asia/Tokyo or America/New_York")
    return name
