"""Exact money. Inside spendgate an amount is a whole number of nano-dollars, whatever the caller's decimal context."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal, InvalidOperation

from spendgate.errors import UsageError

MAX_USD = 10**9  # Keeps nano-dollars inside a 64-bit column.

_EXACT = Context(prec=60)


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
