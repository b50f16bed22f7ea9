"""Amounts of money, tokens and calls, and the limits on them.

Money is a whole number of nano-dollars, so that the caller's decimal context cannot change it.
"""

from collections.abc import Iterable
from datetime import timedelta
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal, InvalidOperation
from enum import IntEnum
from functools import reduce
from operator import add, sub
from typing import NamedTuple

from spendgate.budgets.durations import parse_duration
from spendgate.errors import UsageError

MAX_USD = 10**9  # Keeps nano-dollars inside a 64-bit column.
MAX_COUNT = 10**15

_EXACT = Context(prec=60)


class Limit(IntEnum):
    """One of the four limits that calls use up. It is also the index of its field in `Amount`, `Caps` and `Limits`."""

    USD = 0
    TOKENS = 1
    MODEL_CALLS = 2
    TOOL_CALLS = 3

    @property
    def setting(self) -> str:
        """The name that users know it by, such as `max_usd`."""
        return f"max_{self.name.lower()}"

    def text(self, quantity: int) -> str:
        """A quantity of it, for a message."""
        return dollars(quantity) if self is Limit.USD else str(quantity)


class Caps(NamedTuple):
    """A limit for each field of `Amount`, in its unit; `None` is unlimited."""

    nano_usd: int | None = None
    tokens: int | None = None
    model_calls: int | None = None
    tool_calls: int | None = None

    def less(self, amount: "Amount") -> "Caps":
        """What each cap has left; never negative."""
        return Caps._make(None if cap is None else max(0, cap - used) for cap, used in zip(self, amount, strict=True))

    def admits(self, amount: "Amount") -> bool:
        return (
            (self.nano_usd is None or amount.nano_usd <= self.nano_usd)
            and (self.tokens is None or amount.tokens <= self.tokens)
            and (self.model_calls is None or amount.model_calls <= self.model_calls)
            and (self.tool_calls is None or amount.tool_calls <= self.tool_calls)
        )


NO_CAPS = Caps()


class Amount(NamedTuple):
    """What has been spent, is held, or is needed."""

    nano_usd: int = 0
    tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0

    def plus(self, other: "Amount") -> "Amount":
        return tuple.__new__(Amount, map(add, self, other))

    def minus(self, other: "Amount") -> "Amount":
        return tuple.__new__(Amount, map(sub, self, other))

    def highest(self, other: "Amount") -> "Amount":
        """The larger of each pair of figures."""
        return tuple.__new__(Amount, map(max, self, other))


NOTHING = Amount()


def total(amounts: Iterable[Amount]) -> Amount:
    return reduce(Amount.plus, amounts, NOTHING)


class Limits(NamedTuple):
    """Absent means unlimited, and 0 means none. Build one from outside input with `Limits.parse`."""

    max_usd: Decimal | None = None
    max_tokens: int | None = None
    max_model_calls: int | None = None
    max_tool_calls: int | None = None
    deadline: timedelta | None = None

    @classmethod
    def parse(
        cls,
        max_usd: object = None,
        max_tokens: object = None,
        max_model_calls: object = None,
        max_tool_calls: object = None,
        deadline: object = None,
    ) -> "Limits":
        return cls(
            None if max_usd is None else parse_usd(max_usd, "max_usd"),
            None if max_tokens is None else parse_count(max_tokens, "max_tokens"),
            None if max_model_calls is None else parse_count(max_model_calls, "max_model_calls"),
            None if max_tool_calls is None else parse_count(max_tool_calls, "max_tool_calls"),
            None if deadline is None else parse_duration(deadline),
        )

    @classmethod
    def of(cls, caps: Caps, deadline: timedelta | None = None) -> "Limits":
        usd = None if caps.nano_usd is None else to_usd(caps.nano_usd)
        return cls(usd, caps.tokens, caps.model_calls, caps.tool_calls, deadline)

    def tightest(self, other: "Limits") -> "Limits":
        """The smaller of each pair of limits."""
        return Limits._make(b if a is None else a if b is None else min(a, b) for a, b in zip(self, other, strict=True))

    @property
    def caps(self) -> Caps:
        nano_usd = None if self.max_usd is None else nano_down(self.max_usd)
        return Caps(nano_usd, self.max_tokens, self.max_model_calls, self.max_tool_calls)


UNLIMITED = Limits()


def suggested_cap(limit: Limit, cap: int, least: int) -> int:
    """For advice: twice the present cap, or `least` if that is more, in whole cents."""
    wanted = max(2 * cap, least, 1)
    return min(wanted + -wanted % 10**7, MAX_USD * 10**9) if limit is Limit.USD else min(wanted, MAX_COUNT)


def limit_flag(limit: Limit, quantity: int) -> str:
    """As it is typed: `--max-usd 5`."""
    digits = usd_text(quantity).removesuffix(".00") if limit is Limit.USD else quantity
    return f"--{limit.setting.replace('_', '-')} {digits}"


def parse_count(value: object, name: str) -> int:
    """Read a number of tokens or calls, given as an integer or as its digits."""
    try:
        count = int(str(value))
    except ValueError:
        count = -1
    if not 0 <= count <= MAX_COUNT:
        raise UsageError(f"{name} must be a whole number from 0 to {MAX_COUNT}, such as 100; got {value!r}")
    return count


def parse_usd(value: object, name: str) -> Decimal:
    """Read a dollar amount as a person gives it: `2`, `"0.50"`, `"$2"` or a `Decimal`."""
    try:
        usd = Decimal(str(value).strip().removeprefix("$"))
    except InvalidOperation:
        usd = Decimal("NaN")
    if not usd.is_finite() or not 0 <= usd <= MAX_USD:
        raise UsageError(f"{name} must be a dollar amount from 0 to {MAX_USD}, such as 2 or 0.50; got {value!r}")
    return usd.copy_abs()


def nano_up(usd: Decimal) -> int:
    """A cost or rate in nano-dollars: rounded up, so that it is never understated."""
    return int(usd.scaleb(9, _EXACT).to_integral_value(ROUND_CEILING))


def nano_down(usd: Decimal) -> int:
    """A cap in nano-dollars: rounded down, so that it is never overstated."""
    return int(usd.scaleb(9, _EXACT).to_integral_value(ROUND_FLOOR))


def usd_text(nano: int, places: int = 2) -> str:
    """Fixed-point dollars without a currency sign: every digit that matters, and at least `places` decimals."""
    whole, fraction = divmod(abs(nano), 10**9)
    digits = f"{fraction:09d}".rstrip("0").ljust(places, "0")
    return f"{'-' if nano < 0 else ''}{whole}{'.' if digits else ''}{digits}"


def to_usd(nano: int) -> Decimal:
    return Decimal(usd_text(nano))


def dollars(nano: int) -> str:
    """An amount for a message: `$2.00`, `$0.0125`, `-$0.40`."""
    return f"{'-' if nano < 0 else ''}${usd_text(abs(nano))}"


def money(nano: int, places: int = 4) -> str:
    """Dollars for reading: that many decimals, or all of them for an amount that would show as nothing."""
    size, unit = abs(nano), 10 ** (9 - places)
    text = usd_text(size if size < unit else (size + unit // 2) // unit * unit, places)
    whole, _, fraction = text.partition(".")
    return f"{'-' if nano < 0 else ''}${int(whole):,}.{fraction}"


def exact_money(nano: int) -> str:
    """Every digit that matters, with the thousands marked."""
    whole, _, fraction = money(nano, 9).partition(".")
    return f"{whole}.{fraction.rstrip('0').ljust(2, '0')}"
