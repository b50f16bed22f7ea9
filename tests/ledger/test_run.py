import sys
from datetime import timedelta
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spendgate import ledger as api
from spendgate.budgets.amounts import NOTHING, Amount, Limits
from spendgate.budgets.records import Entry, Line, Rates
from spendgate.errors import LedgerError
from tests.ledger.samples import (
    HOSTILE,
    NOON,
    SESSION,
    call,
    formatted,
    notes,
    problems,
    row,
    run,
    start,
    value,
    with_rule,
)

counts = st.integers(0, 10**7)
names = st.sampled_from([*HOSTILE, "gpt-4o", "o3", ""]) | st.text(max_size=20)
rates = st.builds(Rates, *[st.integers(0, 10**11)] * 4)
lines = st.builds(Line, names, rates, counts, counts, counts, counts, st.integers(-(10**6), 10**9))
lines = lines.filter(lambda line: line.nano_usd >= 0)
entries = st.builds(
    Entry, st.integers(1, 99), st.just(NOON), names, st.lists(lines, min_size=1, max_size=2).map(tuple),
    model_calls=st.integers(0, 1), tool_calls=st.integers(0, 3), lowered_to=st.none() | counts, breach=st.just(False),
)  # fmt: skip


def assert_sound_once_full(ledger, entry):
    admitted = 0
    while not ledger.objection([entry]):
        ledger.add(entry)
        admitted += 1
    assert admitted
    assert problems(b"".join(ledger.render())) == []


@given(st.lists(entries, max_size=4))
def test_any_run_leaves_a_ledger_that_checks_and_reopens_at_its_exact_total(calls):
    document = run(None, calls, max_usd=10**6)
    total = NOTHING
    for entry in calls:
        total = total.plus(entry.amount)
    assert problems(document) == []
    assert value(document, "calls.spent") * 10**9 == total.nano_usd
    assert start(document).spent == total


@settings(max_examples=40)
@given(st.lists(entries, max_size=4), st.sampled_from([None, SESSION]))
def test_the_file_does_not_depend_on_when_it_was_rendered(calls, opening):
    opening = opening and opening.replace(b"default 2.00", b"default 9000000.00")
    ledger = start(opening, max_usd=10**6)
    for entry in calls:
        ledger.objection([entry])
        ledger.add(entry)
        assert problems(b"".join(ledger.render())) == []
    ledger.end("killed")
    assert b"".join(ledger.render()) == run(opening, calls, "killed", max_usd=10**6)


@pytest.mark.parametrize(
    "limit", [{"max_usd": "0.005"}, {"max_tokens": 1199}, {"max_model_calls": 0}, {"max_tool_calls": 1}]
)
def test_each_limit_is_asserted(limit):
    assert problems(run(None, [], **limit)) == []
    assert problems(run(None, [call(tool_calls=2)], **limit)) == ["ASSERT"]


def test_a_run_needs_no_dollar_limit():
    document = run(None, [call(unpriced=True)], deadline="1m")
    assert problems(document) == []
    assert start(document).limits == Limits()


def test_a_row_says_when_what_and_how():
    marked = [call(1, label="critic", lowered_to=2048, cut=True), call(2, state="assumed"), call(3, state="rejected")]
    text = run(None, marked, max_usd=1).decode()
    assert "| 1 | 0.006000000 | claude-sonnet-5 | 2027-01-15 12:00:01 | critic | lowered to 2048, cut | 1000 |" in text
    assert "| charged its whole hold |" in text
    assert "| rejected |" in text
    assert text.count("| claude-sonnet-5 | 3.00 | 3.75 | 0.30 | 15.00 |") == 1


def test_names_that_visimark_would_read_as_numbers_stay_text():
    assert b"| <!---->gpt-4o | 2027-01-15 12:00:01 | <!---->worker-2 |" in run(
        None, [call(model="gpt-4o", label="worker-2")], max_usd=1
    )


def test_the_next_run_goes_on_from_the_spend_the_caps_and_the_step():
    first = run(None, [call(1), call(2, tool_calls=3)], max_usd=2, max_tokens=9000, deadline="1m")
    second = start(first, deadline="1h")
    assert second.limits == Limits(Decimal(2), 9000, deadline=timedelta(hours=1))
    assert (second.spent, second.steps, second.has_policy) == (Amount(12_000_000, 2400, 2, 3), 2, False)


def test_a_flag_lowers_the_cap_for_its_own_run_only_and_never_raises_it():
    first = run(None, [call()], max_usd=2)
    assert start(first, max_usd=5).limits.max_usd == 2
    assert start(first, max_usd="0.001").limits.max_usd == Decimal("0.001")
    second = run(first, max_usd="0.001")
    assert (problems(second), notes(second)) == ([], [])
    assert b"| $0.001 |" in second
    assert start(second).limits.max_usd == 2


@pytest.mark.parametrize("opening", [None, SESSION], ids=["new", "own"])
def test_a_breach_fails_check_under_the_cap_and_stops_later_runs_until_accepted(opening):
    document = run(opening, [call(breach=True)], max_usd=2)
    assert problems(document) == ["ASSERT"]
    with pytest.raises(LedgerError, match="set `accepted_breaches` to 1"):
        start(document)
    accepted = document.replace(
        b"accepted_breaches precision 0 = default 0", b"accepted_breaches precision 0 = default 1"
    )
    assert problems(run(accepted, [call(2)])) == []


def test_rows_recorded_between_runs_count_and_are_sealed_by_the_next(tmp_path):
    path = tmp_path / "run.md"
    path.write_bytes(run(None, [call()], max_usd=2))
    api.record(path, row())
    assert problems(path.read_bytes()) == []
    second = start(path.read_bytes())
    assert (second.spent, second.steps) == (Amount(106_000_000, 101_200, 2, 0), 2)
    assert "SEAL" in problems(run(path.read_bytes()).replace(b"| next |", b"| other |"))


def test_a_ledger_from_init_is_held_by_its_plain_limits(tmp_path):
    api.init(tmp_path / "run.md", max_usd=2, max_tool_calls=4)
    opening = (tmp_path / "run.md").read_bytes()
    assert (start(opening).limits, start(opening).has_policy) == (Limits(Decimal(2), max_tool_calls=4), False)
    assert problems(run(opening, [call(read=5)])) == []


@pytest.mark.parametrize("saved", [SESSION, b"\xef\xbb\xbf" + SESSION.replace(b"\n", b"\r\n"), SESSION.rstrip()])
def test_a_persons_document_keeps_every_line_but_its_totals(saved):
    document = run(saved, [call(6, label="fix", lowered_to=500)])
    assert (problems(document), value(document, "calls.spent")) == ([], Decimal("0.4326"))
    kept = iter(document.splitlines(keepends=True))
    assert all(line in kept for line in saved.splitlines(keepends=True)[:-1])
    assert document.count(b"\r\n") in (0, document.count(b"\n"))
    assert b"| 6 fix (lowered to 500) |" in document


def test_without_cache_or_fee_columns_a_call_is_a_row_per_rate():
    entry = call(6, written=4000, read=10_000, fee=10_000_000, tool_calls=2)
    document = run(SESSION, [entry])
    assert (value(document, "calls.spent") - Decimal("0.4266")) * 10**9 == entry.amount.nano_usd
    assert (start(document).spent[2:], start(document).steps) == ((6, 2), 6)


def test_coarse_rounding_buys_no_free_calls():
    document = run(SESSION, [call(step, fresh=10, output=0) for step in range(100)])
    assert value(document, "calls.spent") == Decimal("0.4266")
    assert start(document).spent.nano_usd >= 426_550_000 + 100 * 30_000


@pytest.mark.parametrize("rule", [b"ROUND(%b, 2)", b"CEILING(%b, 0.05)"])
def test_rows_that_each_round_up_never_take_the_total_past_the_cap(rule):
    exact = b"(InputTok * InCostPerM + OutputTok * OutCostPerM) / 1000000"
    ledger = start(SESSION.replace(b"ROUND(%b, 4)" % exact, rule % exact).replace(b"default 2.00", b"default 0.80"))
    entry = call(fresh=200, output=300, written=1400, fee=5_000_000)  # Three rows of just over half a cent.
    assert_sound_once_full(ledger, entry)


def test_a_document_that_charges_more_than_the_provider_is_held_to_its_own_total():
    ledger = start(SESSION.replace(b"/ 1000000, 4)", b"/ 250000, 4)"))
    assert ledger.has_policy
    assert "spent <= rates.budget" in ledger.objection([call(fresh=30_000)])


@pytest.mark.parametrize("opening", [run(max_usd=2), SESSION], ids=["empty", "own"])
def test_an_added_assert_is_a_policy(opening):
    ledger = start(with_rule(opening, "assert MAX(Cost) <= 0.50"))
    assert ledger.has_policy
    assert ledger.objection([call(output=33_000)]) is None
    assert "MAX(Cost) <= 0.50" in ledger.objection([call(output=34_000)])
    # The worst case is one row, even where the call would be recorded as several.
    assert "MAX(Cost) <= 0.50" in ledger.objection([call(written=70_000, output=17_000)])


def test_a_policy_sees_the_rows_so_far_and_all_calls_in_flight():
    ledger = start(with_rule(run(max_usd=2), "assert SUM(OutputTok) <= 500"))
    ledger.add(call())
    assert ledger.objection([call()]) is None
    assert ledger.objection([call(), call()])


def test_rules_that_look_across_rows_are_kept_true():
    opening = SESSION.replace(b"|   Cost |", b"|   Cost | Share |").replace(
        b"-------:|\n| out", b"-------:|--:|\n| out"
    )
    opening = b"\n".join(
        line + b" 0 |" if b"| 0.0" in line[-10:] or b"| 0.1" in line[-10:] else line for line in opening.split(b"\n")
    )
    opening = with_rule(opening, "Share precision 3 = Cost / SUM(Cost)\nassert MAX(Share) < 0.6")
    assert "MAX(Share)" in start(opening).objection([call(output=60_000)])
    assert problems(run(run(opening, [call(6)]), [call(7)])) == []


@pytest.mark.parametrize(
    ("opening", "message"),
    [
        (b"# Notes\n", "run.md is not a ledger"),
        (b"\xff\xfe#\x00", "run.md"),
        (SESSION.replace(b"OutCostPerM", b"Price"), "OutCostPerM"),
        (SESSION.replace(b" 4200 ", b" 4,200 "), "4,200"),
        (with_rule(SESSION, "assert spent <= typo"), "typo"),
        (with_rule(SESSION, "assert spent <="), "cannot be verified"),
        (run(max_usd=1).replace(b"format 2", b"format 3"), "newer"),
        (run(None, [call()], max_usd=1).replace(b"| 1000 |", b"| 10 |"), "seal"),
    ],
    ids=range(8),
)
def test_a_run_does_not_start_on_what_it_cannot_trust(opening, message):
    with pytest.raises(LedgerError, match=message):
        start(opening, max_usd=1)


@pytest.mark.parametrize(
    "rule", ["assert COUNT(Step) <= 9", "rows = COUNT(Cost)\nleft = 9 - rows\nassert left >= 0"], ids=["plain", "named"]
)
def test_an_assert_that_counts_rows_counts_calls(rule):
    ledger = start(with_rule(SESSION, rule))
    entry = call(written=4000, read=10_000, fee=10_000_000)
    admitted = 0
    while not ledger.objection([call(written=14_000, fee=10_000_000)]):
        ledger.add(entry)
        admitted += 1
    document = b"".join(ledger.render())
    assert (admitted, problems(document)) == (4, [])
    assert (value(document, "calls.spent") - Decimal("0.4266")) * 10**9 == 4 * entry.amount.nano_usd


@given(entries)
def test_a_call_as_one_row_costs_what_its_lines_do(entry):
    opening = with_rule(SESSION, "assert COUNT(Step) <= 6").replace(b"default 2.00", b"default 9000000.00")
    document = run(opening, [entry])
    assert problems(document) == []
    cost = value(document, "calls.spent") - Decimal("0.4266")
    assert abs(cost - Decimal(entry.amount.nano_usd) / 10**9) <= Decimal("0.0004")  # The document rounds each row.


def test_rows_that_each_round_up_keep_any_assert_on_the_total():
    exact = b"(InputTok * InCostPerM + OutputTok * OutCostPerM) / 1000000"
    opening = SESSION.replace(b"ROUND(%b, 4)" % exact, b"CEILING(%b, 0.05)" % exact)
    ledger = start(with_rule(opening, "assert SUM(Cost) <= 0.80"))
    entry = call(fresh=200, output=300, written=1400, read=100)
    assert_sound_once_full(ledger, entry)


def with_column(document, header, cell):
    lines = document.split(b"\n")
    first = next(at for at, line in enumerate(lines) if line.startswith(b"| Step"))
    for at, text in enumerate([header, b"--:", *[cell] * 5], first):
        lines[at] += b" %b |" % text
    return b"\n".join(lines)


@pytest.mark.parametrize(
    ("opening", "column"),
    [
        (with_rule(with_column(SESSION, b"PerToken", b""), "PerToken precision 6 = Cost / OutputTok"), "PerToken"),
        (with_rule(with_column(SESSION, b"Retries", b"0"), "retries = SUM(Retries)"), "Retries"),
    ],
    ids=["divides by tokens", "reads a column that a run leaves blank"],
)
def test_a_run_does_not_start_where_its_rows_would_fail_check(opening, column):
    assert problems(formatted(opening)) == []
    with pytest.raises(LedgerError, match=column):
        start(formatted(opening))


def test_a_column_of_notes_and_a_guarded_division_are_no_obstacle():
    opening = with_column(with_column(SESSION, b"PerToken", b""), b"Owner", b"ops")
    opening = formatted(with_rule(opening, "PerToken precision 6 = IF(OutputTok == 0, 0, Cost / OutputTok)"))
    assert problems(run(opening, [call(6, read=5000), call(7, fresh=0, output=0, state="rejected")])) == []


@settings(max_examples=40)
@given(st.lists(entries, max_size=3), st.sampled_from(["0.005", "2", None]), st.booleans())
def test_a_plain_ledgers_totals_are_what_its_formulas_give(calls, cap, has_credit):
    credit = [Entry(1, NOON, "", (Line("(credit)", fee_nano=-3_000_001),), model_calls=0)] * has_credit
    document = run(None, credit + calls, max_usd=cap, max_tokens=10**12)
    assert formatted(document) == document
    assert set(problems(document)) <= {"ASSERT"}


@pytest.mark.parametrize("anchor", [b"0<!--vmark=calls.tokens-->", b"**0 USD**<!--vmark=calls.spent-->"])
def test_an_anchor_of_the_owners_own_is_kept_up_to_date(anchor):
    assert problems(run(run(max_usd=2) + b"\nSo far " + anchor + b"\n", [call()])) == []


def test_a_call_is_entered_in_a_plain_ledger_without_the_formula_language():
    ledger, files = start(max_usd=2), set()
    ledger.render()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        ledger.add(call(provider="openai", request_id="req_1"))
        ledger.render()
    finally:
        sys.setprofile(None)
    assert files and [name for name in files if "vmark" in name] == []
