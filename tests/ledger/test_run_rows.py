"""What a run's row records: its allowance, its facts and its raises; and how an open run is settled."""

from datetime import timedelta
from decimal import Decimal

import pytest

from spendgate import ledger as api
from spendgate.budgets.amounts import Amount, Limits
from spendgate.errors import LedgerError, UsageError
from spendgate.ledger.book import Book
from spendgate.ledger.facts import BindingLimit, RunFacts
from spendgate.ledger.rows import allowance_entry
from spendgate.ledger.run import RunLedger, raise_closed
from spendgate.ledger.run_rows import recorded_runs
from tests.ledger.samples import FORMAT_1, HOSTILE, NOON, SESSION, call, digests, problems, row, run, start, value

ALLOWANCE = Amount(500_000_000, 90_000, 12, 7)
OPENINGS = pytest.mark.parametrize("opening", [None, SESSION, FORMAT_1["closed"]], ids=["new", "own", "format 1"])


def left_open(opening=None):
    ledger = start(opening, max_usd=1, deadline="25h")
    ledger.add(call(ledger.steps + 1, tool_calls=2))
    ledger.allowance = ALLOWANCE
    ledger.facts = RunFacts(refusals=3)
    return b"".join(ledger.render())


def runs(document):
    return recorded_runs(Book(document, "run.md"))


@OPENINGS
def test_an_open_run_states_its_allowance_under_its_seal(opening):
    document = left_open(opening)
    assert b"| open, at most $0.50 |" in document
    assert problems(document) == []
    unclosed = start(document).unclosed
    assert (unclosed.run_id, unclosed.started, unclosed.entries) == ("r1", NOON, 1)
    assert (unclosed.limits.max_usd, unclosed.limits.deadline) == (1, timedelta(hours=25))
    assert (unclosed.recorded, unclosed.allowance) == (Amount(6_000_000, 1200, 1, 2), ALLOWANCE)
    assert "SEAL" in problems(document.replace(b"[500000000,", b"[6000000,"))
    assert "SEAL" in problems(document.replace(b"at most $0.50", b"at most $0.01"))


@OPENINGS
def test_gate_and_record_count_an_allowance_and_recovery_keeps_their_rows(opening, tmp_path):
    path = tmp_path / "run.md"
    path.write_bytes(left_open(opening))
    rows_hold = value(path.read_bytes(), "calls.spent")
    assert api.gate(path).spent == rows_hold + Decimal("0.494")
    assert api.record(path, row("meanwhile")).spent == rows_hold + Decimal("0.594")
    room = value(path.read_bytes(), "calls.remaining")
    refused = api.gate(path, row(tokens=1000, InCostPerM=(room - Decimal("0.4")) * 1000), append=True)
    assert not refused and "allowance" in refused.message

    before = path.read_bytes()
    ledger = RunLedger.recovering(before, "run.md")
    ledger.add(allowance_entry(ledger.unclosed.allowance.minus(ledger.unclosed.recorded), ledger.steps + 1, NOON))
    ledger.end("killed")
    after = b"".join(ledger.render())
    assert problems(after, digests(before)[-1]) == []
    assert b"| meanwhile " in after
    assert [(each.run_id, each.ended, each.details.facts.refusals) for each in runs(after)[-2:]] == [
        ("r1", "open", 3),
        ("r1", "killed", 3),
    ]
    assert value(after, "calls.spent") == rows_hold + Decimal("0.594")
    assert (start(after).unclosed, start(after).spent.nano_usd) == (None, start(before).spent.nano_usd)


def test_an_open_run_with_a_breach_can_be_settled_and_admits_nothing():
    document = run(None, [call(breach=True)], None, max_usd=1)
    assert "breach" in start(document).full
    ledger = RunLedger.recovering(document, "run.md")
    ledger.end("killed")
    with pytest.raises(LedgerError, match="`accepted_breaches` to 1"):
        start(b"".join(ledger.render()))


def test_facts_come_back_as_they_were_whatever_text_they_hold():
    names = (*HOSTILE[:-1], "--> -- é😀\u2028")
    bound = BindingLimit(limit="max_usd", budget=names[0], cap=5)
    ledger = start(max_usd=1)
    ledger.facts = RunFacts(layers=("fence",), other_hosts=names, bound=bound, tags=dict.fromkeys(names, "-->"))
    document = b"".join(ledger.render())
    assert (problems(document), runs(document)[0].details.facts) == ([], ledger.facts)
    assert "SEAL" in problems(document.replace(b'"fence"', b'"proxy"'))
    ledger.facts = RunFacts(other_hosts=tuple(f"\ud800{number}" for number in range(500)))
    assert runs(b"".join(ledger.render()))[0].details.facts.more_hosts == 450


@OPENINGS
def test_a_live_run_raises_its_own_cap_and_the_documents_only_if_needed(opening):
    ledger = start(opening or run(max_usd=2), max_usd=1, deadline="1m")
    ledger.add(call(9))
    ledger.raise_limits(Limits.parse("1.5", deadline="1h"), "ana", NOON)
    assert value(b"".join(ledger.render()), "rates.budget") == 2
    ledger.add(call(10))
    ledger.raise_limits(Limits.parse("5.125"), "b|o", NOON + 60)
    ledger.add(call(11))
    document = b"".join(ledger.render())
    assert (problems(document), value(document, "rates.budget")) == ([], Decimal("5.125"))
    assert (ledger.limits.max_usd, ledger.limits.deadline) == (Decimal("5.125"), timedelta(hours=1))
    assert b"max_usd raised from $1.50 to $5.125 by b\\|o at 2027-01-15 12:01:00" in document
    unclosed = start(document).unclosed
    assert (unclosed.limits, unclosed.recorded.nano_usd) == (ledger.limits, 18_000_000)


@pytest.mark.parametrize("opening", [run(None, [call(breach=True)], max_usd="0.001"), SESSION, FORMAT_1["closed"]])
def test_a_closed_ledger_is_raised_by_a_sealed_row(opening):
    document = raise_closed(opening, Limits.parse(7), "ana", NOON, name="run.md")
    assert "SEAL" not in problems(document, *digests(opening)[-1:])
    assert "STALE" not in problems(document)
    assert (value(document, "rates.budget"), runs(document)[-1].details.raises[0].who) == (7, "ana")
    assert "SEAL" in problems(document.replace(b"by ana", b"by bob"))
    assert raise_closed(document, Limits.parse(7), "ana", NOON, name="run.md") == document


@pytest.mark.parametrize(
    ("opening", "limits", "error", "message"),
    [
        (SESSION, {"max_usd": 1}, UsageError, r"is \$2.00 already"),
        (SESSION, {"max_tokens": 9}, UsageError, "unlimited"),
        (SESSION, {"deadline": "1h"}, UsageError, "no deadline"),
        (FORMAT_1["open"], {"max_usd": 9}, LedgerError, "never closed"),
        (
            SESSION.replace(b"param budget precision 2 = default", b"budget = 1 *"),
            {"max_usd": 9},
            LedgerError,
            "formula",
        ),
    ],
    ids=range(5),
)
def test_what_cannot_be_raised_is_named(opening, limits, error, message):
    with pytest.raises(error, match=message):
        raise_closed(opening, Limits.parse(**limits), "ana", NOON, name="run.md")


@pytest.mark.parametrize("name", FORMAT_1)
def test_a_ledger_of_format_1_verifies_against_its_old_seals_and_goes_on(name):
    old = FORMAT_1[name]
    new = run(old, [call(9)])
    assert b"format 1" in old and b"format 1" not in new
    assert value(new, "calls.spent") == value(old, "calls.spent") + Decimal("0.006")
    for digest in digests(old):
        assert problems(old, digest) == problems(new, digest) == []


def test_an_open_run_of_format_1_has_no_allowance():
    unclosed = start(FORMAT_1["open"]).unclosed
    assert (unclosed.recorded, unclosed.allowance, unclosed.entries) == (Amount(12_000_000, 2400, 2, 1), None, 2)
    assert unclosed.limits == Limits.parse(1, 500_000, deadline="26h")
