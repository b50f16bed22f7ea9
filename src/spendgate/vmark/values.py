"""The values of the language: how they are read from text, rounded and written."""

import re
from datetime import date
from decimal import ROUND_HALF_UP, Context, Decimal, DivisionByZero, InvalidOperation, Overflow, Underflow
from typing import Any

DIGITS = 40
MAX_WRITTEN_DIGITS = 100  # On either side of the point.


def context(digits: int, max_exponent: int) -> Context:
    """Every field is given, because the missing ones would come from the process's `DefaultContext`."""
    traps = [InvalidOperation, DivisionByZero, Overflow, Underflow]
    return Context(digits, ROUND_HALF_UP, -max_exponent, max_exponent, 1, 0, [], traps)


ARITHMETIC = context(DIGITS, 9999)
_EXACT = context(30_000, 999_999)

UNSIGNED = rf"[0-9]{{1,{MAX_WRITTEN_DIGITS}}}+(?:\.[0-9]{{1,{MAX_WRITTEN_DIGITS}}}+)?+"
ISO_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
# A typographic minus is no decoration: `−5` must not be read as 5.
_MARK = r"[^\d\s.%−–-]++"
_NUMBER = rf"(-?)\s*+(?:({_MARK})\s*+(-?)\s*+)?({UNSIGNED})(?:(%)|\s*+({_MARK}))?"
_DATE_LIKE = "([0-9]{1,4})([./-])([0-9]{1,4})([./-])([0-9]{1,4})"

Decoration = tuple[str, str]
"""What stands before a number, and what stands after it."""
BARE: Decoration = ("", "")


class Fault:
    """Stands where a value could not be had. It flows through operators, so a branch that is not taken cannot fail.

    `operand` is the value that was refused. `cause` is set once the fault has been reported, and says where it arose.
    """

    __slots__ = ("cause", "code", "message", "operand")

    def __init__(self, message: str, code: str = "TYPE", operand: object = None, cause: str = "") -> None:
        self.message = message
        self.code = code
        self.operand = operand
        self.cause = cause


Value = Decimal | date | str


class Numbers(list[Any]):
    """A column known to hold only numbers, which operators can therefore take whole."""


class Number:
    """A number as it stands in the text."""

    __slots__ = ("decoration", "is_percent", "value", "width")

    def __init__(self, found: re.Match[str]) -> None:
        sign, prefix, inner_sign, digits, percent, suffix = found.groups("")
        self.is_percent = bool(percent)
        self.value = Decimal(f"{sign or inner_sign}{digits}{'e-2' if percent else ''}")
        self.width = len(digits.partition(".")[2]) + 2 * self.is_percent
        self.decoration = (prefix, suffix)


def match_number(text: str) -> Number | None:
    """Also matches a number decorated on both sides, which is not a value but is a `UNIT` finding."""
    found = re.fullmatch(_NUMBER, text)
    if not found or (found[1] and found[3]) or (found[2] and found[5]):
        return None
    return Number(found)


def read_number(text: str) -> Number | None:
    number = match_number(text)
    return number if number and not all(number.decoration) else None


def read_date(text: str) -> date | None:
    return make_date(*text.split("-")) if re.fullmatch(ISO_DATE, text) else None


def make_date(year: str | int, month: str | int, day: str | int) -> date | None:
    try:
        return date(int(year), int(month), int(day))
    except (ValueError, OverflowError):
        return None


def date_readings(text: str) -> list[date] | None:
    """What a badly written date could mean, day first. None if the text does not look like a date."""
    found = re.fullmatch(_DATE_LIKE, text)
    if not found:
        return None
    first, separator, middle, other_separator, last = found.groups()
    if separator != other_separator or 4 not in (len(first), len(last)):
        return []
    year, a, b = (first, middle, last) if len(first) == 4 else (last, first, middle)
    return [day for day in dict.fromkeys([make_date(year, b, a), make_date(year, a, b)]) if day]


def plain_width(texts: list[str]) -> int | None:
    """The most decimals among these cells, or None unless every one is a plain number."""
    joined = "\n".join(texts) + "\n"
    if not re.fullmatch(rf"(?:-?{UNSIGNED}\n)++", joined):
        return None
    shapes = joined.encode().translate(bytes.maketrans(b"123456789", b"0" * 9))
    width = 0
    while b"." + b"0" * (width + 1) in shapes:
        width += 1
    return width


def read_column(texts: list[str]) -> tuple[list[Any], int | None]:
    """The cells' values, and the column's width."""
    distinct = list(set(texts))
    width = plain_width(distinct)
    if width is not None and len(distinct) * 2 > len(texts):
        return Numbers(map(Decimal, texts)), width
    if width is not None:
        return Numbers(map(dict(zip(distinct, map(Decimal, distinct), strict=True)).__getitem__, texts)), width
    meanings: dict[str, Value | Fault] = {}
    for text in distinct:
        if number := read_number(text):
            meanings[text], width = number.value, max(width or 0, number.width)
        elif day := read_date(text):
            meanings[text] = day
        elif date_readings(text) is not None:
            meanings[text] = Fault(f'"{text}" is not a date of the form YYYY-MM-DD', "DATE", text)
        else:
            meanings[text] = text
    return tagged(list(map(meanings.__getitem__, texts))), width


def tagged(values: list[Any]) -> list[Any]:
    return Numbers(values) if set(map(type, values)) <= {Decimal} else values


def has_ambiguous_comma(text: str) -> bool:
    return "," in text and re.fullmatch(r"[^\d]{0,5}\d[\d.]*+(?:,[\d.]++)++[^\d]{0,5}", text) is not None


def describe(value: object) -> str:
    """A refused value, for a message."""
    if not isinstance(value, str):
        return {Decimal: "a number", date: "a date"}.get(type(value), "a boolean")
    if has_ambiguous_comma(value):
        return (
            f'"{value}", which is ambiguous: its comma could separate thousands or decimals; '
            "write it with no separator, and a point for decimals"
        )
    return f'the text "{value[:60]}"' if value else "a blank"


def step(width: int) -> Decimal:
    return Decimal(f"1e-{width}")


def rounded(number: Decimal, width: int) -> Decimal:
    return number.quantize(step(width), context=_EXACT)


def hundredfold(number: Decimal) -> Decimal:
    return number.scaleb(2, _EXACT)


def decimals(number: Decimal) -> int:
    """How many decimals the value needs."""
    return len(canonical(number).partition(".")[2])


def canonical(value: Value) -> str:
    """As `eval` prints it: no trailing zeros, and never an exponent."""
    if not isinstance(value, Decimal):
        return str(value)
    text = f"{value:f}" if value else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def written(value: Value, width: int | None, decoration: Decoration = BARE) -> str:
    """As it stands in a cell or an anchor."""
    if not isinstance(value, Decimal):
        return str(value)
    digits = canonical(value.copy_abs()) if width is None else f"{rounded(value, width).copy_abs():f}"
    prefix, suffix = decoration
    return f"{'-' if value < 0 else ''}{prefix}{digits}{' ' if suffix else ''}{suffix}"


def shows(text: str, value: Value, width: int | None) -> bool:
    """Whether stored text still says this value. Numbers are compared at the value's width."""
    if not isinstance(value, Decimal):
        return text == str(value)
    number = read_number(text)
    return number is not None and rounded(number.value, width or 0) == value
