"""Expressions, builtins and precision."""

from decimal import localcontext

import pytest

from spendgate.vmark import Evaluation, parse
from spendgate.vmark.listing import Listing, joined
from tests.vmark.documents import problems, sheet

ROWS = ["-100 | 2030-03-01 | 1.50 | gpt-4o", "0 | 2030-01-15 | 2.125 | o3", "121 | 2030-02-01 | 5% | "]


def document(rules):
    return sheet(rules, *ROWS, head="Flow | Day | Size | Model | Out")


def value(text, name):
    return joined(Listing(parse(text.encode()), None).get(name))


def cases(text):
    return [tuple(map(str.strip, line.split("=>"))) for line in text.strip().splitlines()]


VALUES = """
1 + 2 * 3 - 4 / 8 => 6.5
10 - 3 - 2 => 5
-3 ^ 2 => -9
2 ^ 3 ^ 2 => 512
2 ^ -1 => 0.5
0 ^ 0 => 1
9 ^ 0.5 => 3
-1 * 0 => 0
0.1 + 0.2 => 0.3
2 / 3 => 0.6666666666666666666666666666666666666667
7.5% => 0.075
0.00000025 => 0.00000025
10 ^ 21 => 1000000000000000000000
"a # b" # a comment => a # b
2030-01-31 + 1 => 2030-02-01
1 + 2030-01-31 - 2 => 2030-01-30
2030-03-01 - 2030-02-01 => 28
Σ(Flow) + ∑(Flow) + √(4) ⋅ 2 => 46
||1 - 3| - 5| => 3
⌊-1.5⌋ * ⌈1.5⌉ => -4
SUM(Size) => 3.675
MIN(Flow) => -100
MAX(Day) => 2030-03-01
COUNT(Model) => 3
AVG(Flow) => 7
NPV(10%, Flow) => 0
NPV(1, Flow) => -69.75
IRR(Flow) => 0.1
ROUND(-0.5, 0) => -1
ROUND(0.1255 * 10,2) => 1.26
ABS(-2) => 2
MOD(-8, 5) => -3
SQRT(2.25) => 1.5
FLOOR(-7, 5) => -10
CEILING(1.01, 0.25) => 1.25
EOMONTH(2032-03-15, -1) => 2032-02-29
PMT(10%, 2, 210) => 121
PMT(0, 4, -10) => -2.5
IF(2 == 2.00 and 1 != "1", "y", "n") => y
IF(not 1 < 2 or 2030-01-01 >= 2030-01-02, "y", "n") => n
IF(1 < 2 or 1 > 2 and 1 > 2, "y", "n") => y
IF("😀" < "ﬁ", "y", "n") => y
IF(0 == 0, 0, 1 / 0) => 0
IF(1 < 2 or 1 / 0 > 1, 1, 2) => 1
IF(1 > 2 and 1 / 0 > 1, 1, 2) => 2
"""


@pytest.mark.parametrize(("expression", "expected"), cases(VALUES))
def test_a_value_whatever_the_callers_decimal_context(expression, expected):
    with localcontext(prec=2):
        assert value(document(f"x = {expression}"), "x") == expected


REFUSALS = """
x = .5 => TYPE expected a value, found `.`
x = 1e3 => TYPE expected the end of the line, found `e3`
x = +1 => TYPE expected a value, found `+`
x = true => TYPE expected a value, found `true`
x = 1,200 => TYPE numbers take no thousands separator
is = 1 => TYPE `is` is a reserved word
x = 1 < 2 => TYPE a boolean cannot be bound
Out = Flow < 2 => TYPE a boolean cannot be bound
assert (1 < 2) < 3 => TYPE comparisons do not chain
assert 1 < "a" => TYPE `<` needs two numbers, two dates or two strings
assert 1 => TYPE an assert needs a comparison
assert Flow > 0 => VECTOR `Flow` is a column, not a value.
x = sum(Flow) => TYPE unknown function `sum`
x = ROUND(1) => TYPE ROUND() takes 2 arguments, got 1
x = SUM(Flow * nope) => TYPE SUM() takes a column reference, not an expression
x = Flow + nope => UNDEF unknown name `nope`
x = SUM(Day) => TYPE s.Day, row 1 (-100): SUM() needs numbers, got a date
x = 1 / 0 => TYPE division by zero
x = MOD(1, 0) => TYPE division by zero
x = 0 ^ -1 => TYPE result is not a finite decimal
x = (-8) ^ 0.5 => TYPE result is not a finite decimal
x = 9 ^ 9 ^ 9 ^ 9 => TYPE result is not a finite decimal
x = 0.1 ^ 99999999999 => TYPE result is too close to zero
x = PMT(1, 10 ^ 99, 1) => TYPE result is not a finite decimal
x = SQRT(-1) => TYPE SQRT() needs a number that is not negative
x = FLOOR(1, 0) => TYPE FLOOR() needs a step above 0
x = CEILING(1, -1) => TYPE CEILING() needs a step above 0
x = ROUND(1, -1) => TYPE ROUND() needs a whole number
x = IF(1, 2, 3) => TYPE IF() needs a boolean
x = NPV(-1, Flow) => TYPE NPV() needs a rate above -1
x = IRR(Size) => TYPE IRR() needs cash flows that change sign exactly once
x = PMT(1%, 1.5, 1) => TYPE PMT() needs a rate above -1 and a whole number
x = 2030-01-01 + 0.5 => TYPE a date moves by a whole number of days
x = 2030-02-30 => DATE 2030-02-30 is not a date
x = 9999-12-31 + 1 => DATE the date is outside
x = EOMONTH(9999-12-01, 1) => DATE the date is outside
x precision 19 = 1 => TYPE precision must be a whole number from 0 to 18
x precision 18 = 10 ^ 22 => PRECISION the value and its decimals need more than 40 digits
Out = Flow / 2 => PRECISION `Flow / 2` has no derivable precision
param p = default 1 => PRECISION param p declares no width
param p precision 2 = default 1.255 => PRECISION default 1.255 has 3 decimals; param p declares 2
param p precision 2 = default 1 + 1 => TYPE a param's default must be a number or a percent
param Flow precision 0 = default 1 => DUP `Flow` is already defined in this scope
"Size" is Day => DUP `Day` is already defined in this scope
"Nope" = 1 => UNDEF unknown name `Nope`
"Nope" is n => UNDEF unknown name `Nope`
"""


@pytest.mark.parametrize(("line", "expected"), cases(REFUSALS))
def test_a_bad_line_is_one_finding_and_the_others_still_run(line, expected):
    text = document(f"{line}\nfine = 1")
    [found] = problems(text)
    assert f"{found.code} {found.message}".startswith(expected)
    assert value(text, "fine") == "1"


WIDTHS = """
3.50 => 2
15% => 2
20% => 1
SUM(Size) => 3
MIN(Size) + 1.0 => 3
-1.0 * 2.00 => 3
1.50 ^ 3 => 6
1.5 ^ (1 + 1) => None
4 / 2 + 1 => None
MAX(Day) - MIN(Day) => 0
COUNT(Size) => 0
AVG(Size) => None
SQRT(4) => None
ROUND(1 / 3, 4) => 4
ROUND(1, 1 + 1) => None
FLOOR(1 / 3, 0.05) => 2
MOD(ABS(1.5), 0.25) => 2
IF(1 / 3 < 2, 1.0, 2.000) => 3
"""


@pytest.mark.parametrize(("expression", "expected"), cases(WIDTHS))
def test_a_derived_width(expression, expected):
    assert list(map(str, Evaluation(parse(document(f"x = {expression}").encode())).widths.values())) == [expected]


@pytest.mark.parametrize(
    ("rules", "name", "expected"),
    [
        ("x = y * 3\ny precision 2 = 1 / 8", "x", "0.39"),
        ("Out precision 0 = Size\nx = SUM(Out)", "x", "4"),
        ("Out precision 3 = Flow / SUM(Flow)", "Out", "-4.762, 0, 5.762"),
        ("Out precision 0 = 242 / Flow", "Out", "-2, ?, 2"),
        ("Out precision 0 = IF(Flow == 0, 0, 242 / Flow)", "Out", "-2, 0, 2"),
        ('Out = IF(Model == "o3", 1, 0)', "Out", "0, 1, 0"),
        ("Out precision 2 = NPV(ABS(Flow) * 0, Flow)", "Out", "21, 21, 21"),
        ('o = f * 2\n"Out" is o\n"Flow" is f', "s.Out", "-200, 0, 242"),
        ('"Out" = Day + 1', "Out", "2030-03-02, 2030-01-16, 2030-02-02"),
        ("param = 1\ndefault = param + 1", "default", "2"),
        ("param p precision 2 = default -5%", "p", "-0.05"),
        ("x = 1\nx = 2", "x", "1"),
        ("x = a + b + t.c\na = 1\n```\n```vmark\na = 10\nb = 20\n```\n```vmark #t\nc = 300", "x", "321"),
    ],
)
def test_bindings(rules, name, expected):
    assert value(document(rules), name) == expected


@pytest.mark.parametrize(
    "cell", ["-3.10", "-€3.10", "€-3.10", "€ -3.10", "-3.10 kg", "-310%", "**-3.10** 4", "*-3.1*", "`-3.1`", "**-3.1**"]
)
def test_a_cell_reads_as_a_number(cell):
    assert value(sheet("x = SUM(A)", cell), "x") == "-3.1"


@pytest.mark.parametrize("cell", ["", "1,200", ".5", "1e6", "−5", "2030-01-01T10:00", "o3-mini"])
def test_a_cell_that_is_no_number_is_named(cell):
    [found] = problems(sheet("x = SUM(A)", f"first | {cell}", head="K | A"))
    assert found.message.startswith("s.A, row 1 (first): SUM() needs numbers")
    assert ("ambiguous" in found.message) == (cell == "1,200")


def test_a_table_with_no_rows():
    text = "| A |\n|-|\n" + sheet("x = SUM(A) + COUNT(A)\na = MIN(A)\nb = AVG(A)\nc = NPV(0, A)")
    assert value(text, "x") == "0"
    assert [found.name for found in problems(text)] == ["a", "b", "c"]
