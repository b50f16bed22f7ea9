"""The geometry of the chart of spend over time. `templates/parts.html` draws it."""

import math
from datetime import UTC, datetime, tzinfo
from itertools import accumulate
from typing import NamedTuple

from spendgate.budgets.amounts import exact_money
from spendgate.ledger.report.summary import Summary

WIDTH = 1000  # Of the drawing's own grid, which is stretched to fit. It also bounds the number of points.
HEIGHT = 400


class Level(NamedTuple):
    y: float  # On the grid, from the top.
    label: str


class Chart(NamedTuple):
    line: str  # An SVG path.
    ticks: list[Level]
    spent: Level
    held: Level | None  # What has been spent and is held besides.
    cap: Level | None
    start: str
    end: str


def chart(summary: Summary, cap_nano: int | None, held_nano: int = 0, zone: tzinfo = UTC) -> Chart | None:
    """None if there are no calls."""
    if not summary.times:
        return None
    timed = min(summary.times) > 0 and max(summary.times) - min(summary.times) >= 2
    places = summary.times if timed else range(1, len(summary.costs) + 1)
    start, end = min(places) if timed else 0, max(places)
    costs_by_x = [0.0] * (WIDTH + 1)
    for place, cost in zip(places, summary.costs, strict=True):
        costs_by_x[round((place - start) / (end - start) * WIDTH * 0.98)] += cost  # Leaves room to see the last call.
    levels = list(accumulate(costs_by_x))
    spent = summary.total.nano_usd
    ticks = _ticks(max(*levels, spent + held_nano, cap_nano or 0))

    def y(nano: float) -> float:
        return round(HEIGHT * (1 - max(nano, 0) / ticks[-1]), 1)

    def level(nano: int) -> Level:
        return Level(y(nano), exact_money(nano))

    steps = "".join(f"H{x}V{y(levels[x])}" for x, cost in enumerate(costs_by_x) if cost)
    first, last = _times(start, end, zone) if timed else ("start", f"call {end:,}")
    return Chart(
        line=f"M0 {HEIGHT}{steps}H{WIDTH}",
        ticks=[
            Level(y(tick), exact_money(tick).removesuffix(".00" if ticks[1] % 10**9 == 0 else "")) for tick in ticks
        ],
        spent=level(spent),
        held=level(spent + held_nano) if held_nano else None,
        cap=None if cap_nano is None else level(cap_nano),
        start=first,
        end=last,
    )


def local_time(seconds: float, zone: tzinfo, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    try:
        return datetime.fromtimestamp(seconds, zone).strftime(form)
    except (ValueError, OverflowError):  # A time typed into a ledger may leave the calendar in this zone.
        return "–"


def _ticks(top_nano: float) -> list[int]:
    """Round amounts from zero to at least `top_nano`."""
    rough = max(top_nano, 1000) / 5
    magnitude = 10 ** math.floor(math.log10(rough))
    step = next(int(factor * magnitude) for factor in (1, 2, 2.5, 5, 10) if factor * magnitude >= rough)
    return list(range(0, math.ceil(max(top_nano, 1000) / step) * step + 1, step))


def _times(start: float, end: float, zone: tzinfo) -> tuple[str, str]:
    form = "%Y-%m-%d %H:%M" if end - start > 3600 else "%Y-%m-%d %H:%M:%S"
    first, last = local_time(start, zone, form), local_time(end, zone, form)
    return first, f"{last.removeprefix(first.partition(' ')[0]).strip()} {zone}"
