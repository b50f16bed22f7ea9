import decimal
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spendgate.budgets.amounts import Limits, dollars, nano_up, parse_usd
from spendgate.budgets.durations import format_duration, parse_duration
from spendgate.budgets.records import Line, Rates
from spendgate.errors import UsageError


@pytest.mark.parametrize(
    ("given", "seconds", "canonical"),
    [
        ("250ms", 0.25, "250ms"),
        ("1h30m", 5400, "1h30m"),
        ("1.5s", 1.5, "1s500ms"),
        (" 150m ", 9000, "2h30m"),
        ("1d2h", 93_600, "1d2h"),
        ("1m5ms", 60.005, "1m5ms"),
        ("0s", 0, "0s"),
        (5, 5, "5s"),
    ],
)
def test_durations_are_read_and_normalised(given, seconds, canonical):
    assert parse_duration(given) == timedelta(seconds=seconds)
    assert format_duration(parse_duration(given)) == canonical


@pytest.mark.parametrize(
    "bad",
    ["5", "", "30m1h", "1s1s", "1 h", "-1s", "1H", ".5s", "0.5ms", "٣s", "9" * 5000 + "s", True, -1, 10**400, None],
    ids=lambda value: repr(value)[:12],
)
def test_what_is_not_a_duration_is_refused(bad):
    with pytest.raises(UsageError, match="not a duration"):
        parse_duration(bad)


@given(st.integers(0, 10**12))
def test_a_printed_duration_reads_back(ms):
    assert parse_duration(format_duration(timedelta(milliseconds=ms))) == timedelta(milliseconds=ms)


@pytest.mark.parametrize("bad", ["-1", "nan", "inf", "1e999999999", "two", "1,50", "", True, float("nan")])
def test_a_cap_must_be_a_finite_amount(bad):
    with pytest.raises(UsageError, match="max_usd must be a dollar amount"):
        Limits.parse(max_usd=bad)


@pytest.mark.parametrize("bad", [-1, 1.5, "many", True])
def test_a_count_must_be_whole(bad):
    with pytest.raises(UsageError, match="max_tokens must be a whole number"):
        Limits.parse(max_tokens=bad)


def test_costs_round_up_and_caps_round_down_whatever_the_decimal_context():
    with decimal.localcontext(prec=2):
        assert nano_up(parse_usd("1.2345678901", "cost")) == 1_234_567_891
        assert Limits.parse(max_usd="$1.2345678909").caps[0] == 1_234_567_890
    assert Line("m", Rates(input=37_500_000), input_tokens=1).nano_usd == 38
    assert [dollars(n) for n in (2 * 10**9, 12_500_000, -1)] == ["$2.00", "$0.0125", "-$0.000000001"]


def test_the_tightest_of_each_limit_applies():
    combined = Limits.parse(max_usd=2, max_tokens=0).tightest(Limits.parse(max_usd="0.5", deadline="1s"))
    assert combined == Limits.parse(max_usd="0.5", max_tokens=0, deadline=1)
