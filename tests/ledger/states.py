"""A ledger in each state that a reviewer can meet, with the standing that it must get."""

from spendgate.budgets.amounts import Amount, Limits
from spendgate.ledger.book import Book
from spendgate.ledger.facts import BindingLimit, RunFacts
from spendgate.ledger.reading import LedgerHistory
from spendgate.ledger.report.overall import SpendReport
from spendgate.ledger.run import raise_closed
from spendgate.ledger.verdict import Standing
from tests.ledger.samples import FORMAT_1, NOON, SESSION, call, formatted, run, start

FENCED = {"layers": ("base_url", "proxy", "fence")}
CALLS = [call(1, label="plan", written=8000), call(20, read=8000, model="small"), call(40, label="plan", output=4000)]


def live(entries=CALLS, *, opening=None, how="closed", allowance=None, facts=None, **limits):
    ledger = start(opening, **limits)
    ledger.facts, ledger.allowance = RunFacts(**FENCED | (facts or {})), allowance
    for entry in entries:
        ledger.add(entry)
    if how:
        ledger.end(how)
    return b"".join(ledger.render())


def report(*documents, name=None):
    books = (Book(document, name or f"{number}.md") for number, document in enumerate(documents, 1))
    return SpendReport(list(map(LedgerHistory.of, books)))


def refused(limit="max_usd", **bound):
    return {"refusals": 2, "bound": BindingLimit(limit=limit, **bound)}


def with_row(document, tokens):
    """As if typed in below the last call, and then formatted."""
    head, rule, tail = document.rpartition(b"\n```vmark #calls")
    cells = f"| 41 | 0 | m | | typed | | {tokens} | 0 | 0 | 0 | 1 | 0 | 0 | 0 | 0 | 0 | 0 | |\n"
    return formatted(head + cells.encode() + rule + tail)


GOOD = live(max_usd="0.20")
STATES = {
    "good": (GOOD, Standing.HELD),
    "unfenced": (
        live(max_usd=5, facts={"layers": ("base_url",), "no_fence_because": "it needs Linux", "other_hosts": ("a.b",)}),
        Standing.HELD,
    ),
    "assumed": (live([*CALLS, call(41, state="assumed")], max_usd=5), Standing.HELD),
    "millions": (live([call(fee=1_170_000 * 10**9)], max_usd=2_000_000), Standing.HELD),
    "format-1": (FORMAT_1["closed"], Standing.NOTED),
    "unsealed": (SESSION, Standing.NOTED),
    "raised": (raise_closed(GOOD, Limits.parse(5), "ana", NOON, name="run.md"), Standing.NOTED),
    "cap-edited": (formatted(GOOD.replace(b"default 0.20", b"default 50.00")), Standing.NOTED),
    "negative-row": (with_row(GOOD, -100_000), Standing.NOTED),
    "killed": (live(max_usd=5, how="killed"), Standing.NOTED),
    "refused": (
        live(opening=live([], max_usd=10), max_usd="0.11", facts=refused(cap=11 * 10**7, left=2_600_000, needed=10**7)),
        Standing.STOPPED,
    ),
    "by-calls": (live(max_model_calls=3, facts=refused("max_model_calls", cap=3, left=0, needed=1)), Standing.STOPPED),
    "by-budget": (live(max_usd=10, facts=refused(budget="team", cap=10**9, left=0, needed=10**7)), Standing.STOPPED),
    "deadline": (live(deadline="1m", facts={"expired": True}), Standing.STOPPED),
    "upstream": (live(max_usd=10, facts={"upstream_cut": 1}), Standing.STOPPED),
    "no-calls": (live([], max_usd=5), Standing.UNMETERED),
    "open": (live(max_usd="0.20", how=None, allowance=Amount(150_000_000, 10**5, 9, 0)), Standing.OPEN),
    "open-format-1": (FORMAT_1["open"], Standing.OPEN),
    "overspent": (live([call(fee=84_000_000, breach=True)], max_usd="0.05"), Standing.OVER),
    "over-its-flag": (live(opening=run(max_usd=10), max_usd="0.05"), Standing.OVER),
    "row-edited": (formatted(GOOD.replace(b"| 4000 |", b"| 40 |")), Standing.UNVERIFIED),
    "total-edited": (GOOD.replace(b"**$0.11**", b"**$0.01**"), Standing.UNVERIFIED),
    "model-total-edited": (GOOD.replace(b"| $0.0990 |", b"| $0.0090 |"), Standing.UNVERIFIED),
}
