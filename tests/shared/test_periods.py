from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spendgate.budgets.periods import parse_timezone, period_at
from spendgate.errors import UsageError

# Their clocks change at midnight, by half an hour, or twice within weeks.
AWKWARD_ZONES = ["America/Havana", "America/Santiago", "Australia/Lord_Howe", "Africa/Casablanca", "Asia/Beirut"]


@pytest.mark.parametrize(
    ("now", "per", "start", "resets"),
    [
        ("2026-05-17T23:59Z", "week", "2026-05-11T00:00Z", "2026-05-18 00:00 UTC"),
        ("2026-12-31T23:59Z", "month", "2026-12-01T00:00Z", "2027-01-01 00:00 UTC"),
        ("2028-02-29T00:00Z", "month", "2028-02-01T00:00Z", "2028-03-01 00:00 UTC"),
    ],
)
def test_weeks_start_on_monday_and_months_on_the_first(now, per, start, resets):
    period = period_at(datetime.fromisoformat(now).timestamp(), per, "UTC")
    assert (period.start, period.resets) == (datetime.fromisoformat(start).timestamp(), resets)


@given(st.floats(1.7e9, 2e9), st.sampled_from(["day", "week", "month"]), st.sampled_from(AWKWARD_ZONES))
def test_periods_follow_each_other_with_no_gap_or_overlap(now, per, zone):
    for _ in range(200):
        period = period_at(now, per, zone)
        assert period.start <= now < period.end
        assert period_at(period.end - 4e-7, per, zone) == period
        assert period_at(period.end, per, zone).start == period.end
        now = period.end


def test_a_zone_may_be_typed_loosely_but_must_mean_the_same_on_every_machine():
    assert parse_timezone(" america/new york") == "America/New_York"
    for text in ("localtime", "Tokyo", "+09:00", "../etc/passwd", ""):
        with pytest.raises(UsageError, match="IANA name"):
            parse_timezone(text)
