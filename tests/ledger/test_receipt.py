"""The receipt's advice. `tests/ledger/test_verdict.py` holds the rest of it to `check`."""

import re
import shlex
import sys
from decimal import Decimal

import pytest

from spendgate.budgets.amounts import Limits
from spendgate.cli._receipt import RunOutcome, receipt
from spendgate.testing import FakeProvider, Reply
from tests.ledger.samples import call, run
from tests.ledger.states import CALLS, live, refused

CENT = 10**7
AGENT = """
import json, os, urllib.request
body = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2000}).encode()
headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
while True:
    urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
"""


def lines(text, word):
    """Those of the receipt under that word."""
    found = re.search(rf"(?m)^  {word} +(.*(?:\n {{10}}.*)*)", text)
    return [line.strip() for line in found[1].splitlines()] if found else []


def advice(document, word="go on", **asked):
    return lines(receipt(RunOutcome("my run.md", document, asked=Limits.parse(**asked))), word)


@pytest.mark.parametrize(
    ("ledger_cap", "flag", "expected"),
    [
        (None, "0.11", ["spendgate raise 'my run.md' --max-usd 0.22", "then run again with {} --max-usd 0.22"]),
        ("0.11", None, ["spendgate raise 'my run.md' --max-usd 0.22", "then run again with {}"]),
        ("0.11", "5", ["spendgate raise 'my run.md' --max-usd 0.22", "then run again with {}"]),
        ("5", "0.11", ["run again with {} --max-usd 0.22"]),
        ("0.15", "0.11", ["run again with {} --max-usd 0.15"]),
        ("0.111", "0.11", ["spendgate raise 'my run.md' --max-usd 0.22", "then run again with {} --max-usd 0.22"]),
    ],
)
def test_whichever_of_the_ledgers_cap_and_the_flag_is_too_low_is_raised(ledger_cap, flag, expected):
    document = live(opening=ledger_cap and run(max_usd=ledger_cap), max_usd=flag, facts=refused(needed=CENT))
    assert advice(document, max_usd=flag) == [line.format("--ledger 'my run.md'") for line in expected]


def test_the_advice_names_the_limit_and_the_budget_that_bound():
    by_calls = live(max_usd=5, max_model_calls=3, facts=refused("max_model_calls", needed=1))
    assert advice(by_calls)[0] == "spendgate raise 'my run.md' --max-model-calls 6"
    by_budget = live(
        max_usd=5, facts=refused(budget="a team", cap=100 * CENT, left=0, needed=250 * CENT, resets="noon")
    )
    assert advice(by_budget)[0] == "spendgate budget set 'a team' --max-usd 3.50"
    assert "wait for its reset at noon" in advice(by_budget)[1]
    assert advice(live([call(cut=True)], max_usd=5, max_tokens=1200))[0].endswith("--max-tokens 2400")
    assert advice(live(max_usd=5)) == []


def test_money_that_could_not_be_used_brings_up_stop_at():
    unspent = advice(live(max_usd="0.20", facts=refused(needed=30 * CENT)), "tip")
    assert unspent[0].startswith("$0.0926 of the cap was left unspent")
    assert unspent[1] == "--stop-at-usd 0.20 --max-usd 0.50"
    assert advice(live(max_usd="0.14", facts=refused(needed=30 * CENT)), "tip") == []
    waited = live(max_usd=2, facts={"waited_calls": 40, "waited_s": 15.0})
    assert advice(waited, "waited") == ["40 calls waited for room under a cap, 15.0 s in all"]
    assert advice(waited, "tip")[1] == "--stop-at-usd 2 --max-usd 4"


def test_assumed_charges_show_apart_from_reported_ones():
    earlier = live([call(state="assumed", output=9000)], max_usd=5)
    document = live([*CALLS, call(41, state="assumed")], opening=earlier)
    assert advice(document, "assumed") == ["$0.144 was charged in full for want of usage, and $0.1074 as reported"]


def test_the_advice_works_when_pasted(spendgate):
    with FakeProvider(Reply(tokens=2000)) as provider:

        def agent(*flags):
            done = spendgate("run", *flags, "--", sys.executable, "-c", AGENT, env=provider.env)
            assert done.returncode == 3
            return lines(done.stderr, "go on")

        old_flags = ["--max-usd", "0.03", "--ledger", "my run.md"]
        command, _ = agent(*old_flags)
        assert spendgate(*shlex.split(command)[1:]).returncode == 0
        (again,) = agent(*old_flags)  # The flag still lowers the raised cap.
        assert provider.bill <= Decimal("0.03")
        agent(*old_flags, *shlex.split(again.removeprefix("run again with")))
        assert Decimal("0.03") < provider.bill <= Decimal("0.06")
    report = spendgate("report", "my run.md", "--markdown")
    assert report.returncode == 0 and "Stopped by a limit" in report.stdout and "from $0.03 to $0.06" in report.stdout
