"""NPV and IRR, worked with spare digits and rounded once."""

from decimal import MAX_EMAX, Decimal, localcontext

from spendgate.vmark.functions import refuse
from spendgate.vmark.values import DIGITS, Fault, context

_WORKING = context(3 * DIGITS, MAX_EMAX)
_TOLERANCE = Decimal(f"1e-{2 * DIGITS}")


def net_present_value(flows: list[Decimal], rate: object) -> Decimal | Fault:
    if not isinstance(rate, Decimal):
        return rate if isinstance(rate, Fault) else refuse("NPV", "a number", rate)
    if rate <= -1:
        return Fault("NPV() needs a rate above -1")
    with localcontext(_WORKING):
        growth, total = 1 + rate, Decimal(0)
        for flow in reversed(flows):
            total = total / growth + flow
    return +total


def internal_rate(flows: list[Decimal]) -> Decimal | Fault:
    signs = [flow > 0 for flow in flows if flow]
    if sum(map(bool.__ne__, signs, signs[1:])) != 1:
        return Fault("IRR() needs cash flows that change sign exactly once")
    with localcontext(_WORKING):
        discount = _root(flows if signs[-1] else [-flow for flow in flows])
        if discount is None:
            return Fault("IRR() cannot pin the rate down", "PRECISION")
        growth = context(DIGITS + 30, MAX_EMAX).divide(1, discount)  # Drops the search's noise, so that 0 is 0.
    return growth - 1


def _root(flows: list[Decimal]) -> Decimal | None:
    """The one positive zero of Σ flowₖ·xᵏ, which is negative below it. Newton's method, kept inside a bracket."""
    sizes = [abs(flow) for flow in flows if flow]
    high = 2 + max(sizes) / min(sizes)
    low, x, stride = 1 / high, Decimal(1), high
    for _ in range(1000):
        value = slope = Decimal(0)
        for flow in reversed(flows):
            value, slope = value * x + flow, slope * x + value
        low, high = (x, high) if value < 0 else (low, x)
        guess = x - value / slope if slope else low
        if not value or (slope and abs(guess - x) < x * _TOLERANCE):
            return x
        if not low < guess < high or abs(guess - x) * 2 > stride:
            guess = (low * high).sqrt()
        x, stride = guess, abs(guess - x)
    return None
