"""Operators and builtins, on single values and on whole columns. The caller sets the decimal context."""

import operator
from collections.abc import Callable, Iterable
from datetime import date
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal, DecimalException, Underflow
from functools import partial
from itertools import repeat
from typing import Any

from spendgate.vmark.values import (
    DIGITS,
    Fault,
    Numbers,
    context,
    describe,
    has_ambiguous_comma,
    make_date,
    step,
    tagged,
)

REDUCES = ("SUM", "MIN", "MAX", "COUNT", "AVG", "NPV", "IRR")
ARITY = {
    **dict.fromkeys(["SUM", "MIN", "MAX", "COUNT", "AVG", "IRR", "ABS", "SQRT"], 1),
    **dict.fromkeys(["NPV", "ROUND", "MOD", "FLOOR", "CEILING", "EOMONTH"], 2),
    **dict.fromkeys(["IF", "PMT"], 3),
}

_DATE_RANGE = "the date is outside the years 1 to 9999"
_BY_ZERO = "division by zero"
_NOT_FINITE = "result is not a finite decimal"
_LONG_DIVISION = context(20_200, 999_999)  # Room for the whole quotient of any two numbers.


def is_whole(number: Decimal) -> bool:
    return number == number.to_integral_value()


def _divide(a: Decimal, b: Decimal) -> Decimal | Fault:
    return a / b if b else Fault(_BY_ZERO)


def _power(a: Decimal, b: Decimal) -> Decimal | Fault:
    if not a and b <= 0:
        return Fault(_NOT_FINITE) if b else Decimal(1)
    return a**b


def _round(x: Decimal, places: Decimal) -> Decimal | Fault:
    if places < 0 or not is_whole(places):
        return Fault("ROUND() needs a whole number of decimals, 0 or more")
    return +x if places >= DIGITS - x.adjusted() - 1 else x.quantize(step(int(places)))


def _to_multiple(name: str, rounding: str, x: Decimal, size: Decimal) -> Decimal | Fault:
    return (x / size).to_integral_value(rounding) * size if size > 0 else Fault(f"{name}() needs a step above 0")


def _payment(rate: Decimal, periods: Decimal, principal: Decimal) -> Decimal | Fault:
    if periods <= 0 or not is_whole(periods) or rate <= -1:
        return Fault("PMT() needs a rate above -1 and a whole number of periods above 0")
    if not rate:
        return principal / periods
    growth = (1 + rate) ** periods
    return principal * rate * growth / (growth - 1)


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "^": _power,
    "negate": operator.neg,
    "ABS": abs,
    "ROUND": _round,
    "MOD": lambda x, y: +_LONG_DIVISION.remainder(x, y) if y else Fault(_BY_ZERO),
    "SQRT": lambda x: x.sqrt() if x >= 0 else Fault("SQRT() needs a number that is not negative"),
    "FLOOR": partial(_to_multiple, "FLOOR", ROUND_FLOOR),
    "CEILING": partial(_to_multiple, "CEILING", ROUND_CEILING),
    "PMT": _payment,
}
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def refuse(name: str, wanted: str, value: object) -> Fault:
    shown = f"{name}()" if name.isupper() else f"`{'-' if name == 'negate' else name}`"
    return Fault(f"{shown} needs {wanted}, got {describe(value)}", operand=value)


def _shift(day: date, days: Decimal) -> date | Fault:
    if not is_whole(days):
        return Fault("a date moves by a whole number of days")
    ordinal = days + day.toordinal()
    return date.fromordinal(int(ordinal)) if 1 <= ordinal <= date.max.toordinal() else Fault(_DATE_RANGE, "DATE")


def _end_of_month(day: object, months: object) -> date | Fault:
    if not isinstance(day, date):
        return refuse("EOMONTH", "a date", day)
    if not isinstance(months, Decimal) or not is_whole(months):
        return refuse("EOMONTH", "a whole number of months", months)
    year, month = divmod(day.year * 12 + day.month - 1 + int(months), 12)
    ends = (make_date(year, month + 1, last) for last in (31, 30, 29, 28))
    return next(filter(None, ends), Fault(_DATE_RANGE, "DATE"))


def _compare(name: str, a: Any, b: Any) -> bool | Fault:
    text = a if isinstance(a, str) else b
    if name in _ORDERINGS:
        if type(a) is not type(b) or isinstance(a, bool):
            return refuse(name, "two numbers, two dates or two strings", text)
        if isinstance(a, str):
            a, b = a.encode("utf-16-be"), b.encode("utf-16-be")
        return bool(_ORDERINGS[name](a, b))
    if {type(a), type(b)} == {str, Decimal} and has_ambiguous_comma(text):
        return refuse(name, "a number", text)
    return bool(type(a) is type(b) and a == b) == (name == "==")


def _logic(name: str, first: Any, *rest: Any) -> Any:
    """Whatever the answer does not need may have failed."""
    if not isinstance(first, bool):
        return first if isinstance(first, Fault) else refuse(name, "a boolean", first)
    if name == "IF":
        return rest[0] if first else rest[1]
    if name == "not":
        return not first
    if first == (name == "or"):
        return first
    return rest[0] if isinstance(rest[0], bool | Fault) else refuse(name, "a boolean", rest[0])


_LOGIC = ("IF", "and", "or", "not")


def first_fault(values: Iterable[Any]) -> Fault | None:
    return next((value for value in values if isinstance(value, Fault)), None)


def guarded(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except Underflow:
        return Fault("result is too close to zero to hold")
    except DecimalException:
        return Fault(_NOT_FINITE)


def _call(name: str, *args: Any) -> Any:
    if name in _LOGIC:
        return _logic(name, *args)
    kinds = tuple(map(type, args))
    if Fault in kinds:
        return args[kinds.index(Fault)]
    if name == "EOMONTH":
        return _end_of_month(*args)
    if name not in _ON_NUMBERS:
        return _compare(name, *args)
    if kinds.count(Decimal) == len(kinds):
        return guarded(_ON_NUMBERS[name], *args)
    if name in ("+", "-") and kinds == (date, Decimal):
        return _shift(args[0], args[1] if name == "+" else args[1].copy_negate())
    if name == "+" and kinds == (Decimal, date):
        return _shift(args[1], args[0])
    if name == "-" and kinds == (date, date):
        return Decimal((args[0] - args[1]).days)
    odd = [arg for arg in args if isinstance(arg, str)] or [arg for arg in args if not isinstance(arg, Decimal)]
    return refuse(name, "a number", odd[0])


def apply(name: str, args: list[Any]) -> Any:
    """Any argument may be a list with a value for each row. Then so is the result, unless the whole of it fails."""
    if not any(isinstance(arg, list) for arg in args):
        return _call(name, *args)
    if name not in _LOGIC and (fault := first_fault(args)):
        return fault
    columns = [arg if isinstance(arg, list) else repeat(arg) for arg in args]
    if all(isinstance(arg, Numbers | Decimal) for arg in args):
        try:
            if (result := _in_one_pass(name, columns, args[-1])) is not None:
                return Numbers(result)
        except DecimalException:
            pass  # Going row by row finds out which rows fail.
    return tagged(list(map(partial(_call, name), *columns)))


def _in_one_pass(name: str, columns: list[Any], last: Any) -> Iterable[Decimal] | None:
    """The common arithmetic, with no Python code run for a row."""
    if name in ("+", "-", "*", "/", "negate", "ABS"):
        return map(operator.truediv if name == "/" else _ON_NUMBERS[name], *columns)
    if isinstance(last, Decimal):
        if name == "ROUND" and 0 <= last < DIGITS and is_whole(last):
            return map(Decimal.quantize, columns[0], repeat(step(int(last))))
        if name in ("FLOOR", "CEILING") and last > 0:
            quotients = map(operator.truediv, *columns)
            rounding = repeat(ROUND_FLOOR if name == "FLOOR" else ROUND_CEILING)
            return map(operator.mul, map(Decimal.to_integral_value, quotients, rounding), columns[1])
    return None


def derived_width(name: str, widths: list[int | None], literal: object) -> int | None:
    """The width of a result, from those of its operands. `literal` is the last operand, if that is a literal."""
    whole = int(min(literal, Decimal(1000))) if isinstance(literal, Decimal) and is_whole(literal) else None
    if name == "ROUND":
        return whole
    if name == "COUNT":
        return 0
    if name in ("FLOOR", "CEILING"):
        return widths[1]
    operands = widths[1:] if name == "IF" else widths
    known = [width for width in operands if width is not None]
    if len(known) < len(operands):
        return None
    if name == "^":
        return None if whole is None else min(known[0] * whole, 1000)
    if name == "*":
        return sum(known)
    return max(known) if name in ("+", "-", "negate", "ABS", "MOD", "IF", "SUM", "MIN", "MAX") else None
