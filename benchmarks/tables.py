"""Results as Markdown."""

import operator
from collections.abc import Iterable, Sequence

MISSING = "not measured"
TARGET_HEADINGS = ("Measure", "Result", "Target", "Met")

_COMPARISONS = {"at most": operator.le, "under": operator.lt, "at least": operator.ge}


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, rule, *rows])


def figure(value: float | None, unit: str = "") -> str:
    """Three significant digits, or the whole number."""
    if value is None:
        return MISSING
    return (f"{value:,.0f}" if abs(value) >= 99.95 or isinstance(value, int) else f"{value:#.3g}") + unit


def ratio(ours: float | None, theirs: float | None) -> float | None:
    return None if ours is None or not theirs else ours / theirs


def target(measure: str, value: float | None, comparison: str, bound: float, unit: str = "") -> list[str]:
    """A row under TARGET_HEADINGS."""
    met = MISSING if value is None else "yes" if _COMPARISONS[comparison](value, bound) else "**no**"
    return [measure, figure(value, unit), f"{comparison} {bound:,g}{unit}", met]
