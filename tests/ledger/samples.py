"""Documents and calls that the ledger tests share."""

import re
from pathlib import Path

from spendgate import vmark
from spendgate.budgets.amounts import Limits
from spendgate.budgets.records import Entry, Line, Rates
from spendgate.ledger import seal
from spendgate.ledger.book import Book
from spendgate.ledger.overview import repair_overview
from spendgate.ledger.run import RunLedger
from spendgate.ledger.verdict import judge

EXAMPLES = Path(__file__).parents[2] / "examples" / "ledger"
SESSION = (EXAMPLES / "session.md").read_bytes()
# Written by version 0.1.0. They must never be regenerated.
FORMAT_1 = {path.stem: path.read_bytes() for path in sorted(Path(__file__).with_name("format_1").glob("*.md"))}
NOON = 1_800_014_400.0  # 2027-01-15 12:00:00 UTC
RATES = Rates(3_000_000_000, 3_750_000_000, 300_000_000, 15_000_000_000)
HOSTILE = [
    "a|b",
    "a\\|b\\",
    "two\nlines\r\n| 1 | 2 |",
    "`code` **bold** _it_ ~~gone~~",
    "<script>alert(1)</script>",
    "**$9**<!--vmark=calls.spent-->",
    "<!--spendgate:format 9-->",
    "![x](http://example.invalid/x.png) &amp; www.example.invalid",
    "```vmark #calls",
    "\x1b[31m\u202e\ud800\x00",
]


def call(step=1, *, fresh=1000, output=200, written=0, read=0, fee=0, model="claude-sonnet-5", label="", **marks):
    """$0.006, unless told otherwise."""
    return Entry(step, NOON + step, label, (Line(model, RATES, fresh, written, read, output, fee),), **marks)


def start(opening=None, **limits):
    return RunLedger(opening, Limits.parse(**limits), run_id="r1", started=NOON, name="run.md")


def run(opening=None, entries=(), how="closed", **limits):
    """The file that a whole run leaves."""
    ledger = start(opening, **limits)
    for entry in entries:
        ledger.add(entry)
    if how:
        ledger.end(how)
    return b"".join(ledger.render())


def with_rule(document, rule):
    return document.replace(b"assert spent <= rates.budget", b"assert spent <= rates.budget\n" + rule.encode())


def row(step="next", tokens=100_000, **others):
    """$0.10, unless told otherwise."""
    six = {"Step": step, "Model": "m", "InputTok": tokens, "OutputTok": 0, "InCostPerM": "1.00", "OutCostPerM": "5.00"}
    return six | others


def pairs(values):
    return [f"{name}={value}" for name, value in values.items()]


def digests(document):
    return [digest.decode() for digest in re.findall(rb"(\w+)<!--spendgate:seal", document)]


def verdict(document, digest=None):
    return judge(Book(document, "run.md"), digest)


def findings(document, digest=None):
    parsed = vmark.parse(document)
    return verdict(parsed, digest).findings if "calls" in parsed.sheets else seal.findings(parsed, digest)


def problems(document, digest=None):
    return [found.code for found in findings(document, digest) if found.is_problem]


def notes(document, digest=None):
    return [found.message for found in findings(document, digest) if not found.is_problem]


def value(document, name):
    return vmark.Evaluation(vmark.parse(document)).scalars[name]


def formatted(document):
    return repair_overview(vmark.repair(vmark.parse(document)).data)
