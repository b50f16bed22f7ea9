"""One verdict: no receipt, summary or page is more reassuring than `check` on the same file."""

import io
import json
import re
from contextlib import redirect_stderr, redirect_stdout
from html import unescape

import pytest
from hypothesis import event, given
from hypothesis import strategies as st

from spendgate import ledger as api
from spendgate.budgets.amounts import Amount, Limits
from spendgate.cli import main
from spendgate.cli._receipt import RunOutcome, receipt
from spendgate.errors import SpendgateError
from spendgate.ledger import wording
from spendgate.ledger.cells import unescape as unescape_markdown
from spendgate.ledger.facts import BindingLimit
from spendgate.ledger.report.markdown import as_markdown
from spendgate.ledger.report.page import as_page
from spendgate.ledger.rows import allowance_entry
from spendgate.ledger.run import RunLedger, raise_closed
from spendgate.ledger.verdict import Standing
from tests.ledger.samples import FORMAT_1, NOON, SESSION, call, formatted, notes, problems, row, run, start, verdict
from tests.ledger.states import GOOD, STATES, live, refused, report


def command(*words):
    out = io.StringIO()
    with redirect_stdout(out), redirect_stderr(out):
        return main(list(map(str, words))), out.getvalue()


@pytest.mark.parametrize("state", STATES)
def test_each_state_has_its_standing(state):
    document, standing = STATES[state]
    assert verdict(document).standing is standing


calls = st.lists(
    st.builds(
        call,
        output=st.sampled_from([0, 200, 9000]),
        state=st.sampled_from(["settled", "settled", "assumed"]),
        cut=st.sampled_from([False] * 7 + [True]),
        breach=st.sampled_from([False] * 15 + [True]),
    ),
    max_size=3,
)
runs = st.fixed_dictionaries(
    {
        "entries": calls,
        "max_usd": st.sampled_from([None, 5, 5, "0.10"]),
        "how": st.sampled_from(["closed", "closed", "closed", "killed", None]),
        "allowance": st.just(Amount(90_000_000, 9000, 4, 0)),
        "facts": st.sampled_from([{}, {}, {}, refused(cap=1), refused(budget="team"), {"expired": True}]),
    }
)
steps = st.one_of(
    st.tuples(st.just("run"), runs),
    st.tuples(st.just("record"), st.sampled_from([-50_000, 1000, 9_000_000])),
    st.tuples(st.sampled_from(["raise", "recover", "fmt", "edit cap"]), st.none()),
    st.tuples(st.sampled_from(["change a digit", "drop a line"]), st.integers(0, 10**4)),
)


def take_step(path, kind, detail):
    document = path.read_bytes()
    if kind == "run":
        document = live(opening=document, **detail)
    elif kind == "record":
        api.record(
            path, row(tokens=detail, Time="2027-01-15 13:00:00") if b"| Time" in document else row(tokens=detail)
        )
        return
    elif kind == "raise":
        document = raise_closed(document, Limits.parse(20), "ana", NOON, name="run.md")
    elif kind == "recover":
        ledger = RunLedger.recovering(document, "run.md")
        ledger.add(allowance_entry(ledger.allowance or Amount(), ledger.steps + 1, NOON))
        ledger.end("killed")
        document = b"".join(ledger.render())
    elif kind == "fmt":
        document = formatted(document)
    elif kind == "edit cap":
        document = formatted(re.sub(rb"(budget precision . = default )", rb"\g<1>1", document))
    else:
        places = list(re.finditer(rb"[0-9]" if kind == "change a digit" else rb".+\n", document))
        place = places[detail % len(places)]
        document = document[: place.start()] + (b"7" if kind == "change a digit" else b"") + document[place.end() :]
    path.write_bytes(document)


@given(st.sampled_from([GOOD, run(max_usd=2), SESSION, *FORMAT_1.values()]), st.lists(steps, max_size=4))
def test_nothing_is_more_reassuring_than_check(tmp_path_factory, opening, history):
    path = tmp_path_factory.mktemp("ledger") / "run.md"
    path.write_bytes(opening)
    for step in history:
        try:
            take_step(path, *step)
        except SpendgateError:
            event("a step was refused")
    page = path.with_name("page.html")
    code, printed = command("check", path)
    checked = json.loads(command("check", "--json", path)[1])["files"][0] if code < 2 else {}
    text, markdown = command("report", path, "--html", page), command("report", path, "--markdown")
    views = {"receipt": receipt(RunOutcome(str(path), path.read_bytes()))}
    if "verdict" not in checked:  # It is no longer a ledger, and nothing may pass it off as one.
        assert text[0] == markdown[0] == 2 and not page.exists() and "does not verify" in views["receipt"]
        return
    assert text[0] == markdown[0] == code
    views |= {"text": text[1], "page": unescape(page.read_text())}
    views["markdown"] = unescape_markdown(markdown[1].replace("<!---->", ""))
    findings = checked["findings"]
    messages = [" ".join(found["details"].get("message", "").split()) for found in findings]
    event(checked["verdict"]["standing"])
    for name, view in views.items():
        assert checked["verdict"]["headline"][1:] in view, name
        assert len(findings) > 10 or [message for message in messages if message not in view] == [], name
        assert not (code and re.search("(?i)within (its |the )?limits|no limit was passed", view)), name
    is_green = "banner good" in views["page"] or "✅" in views["markdown"]
    assert not is_green or (
        code == 0 and findings == [] and " 0 refused" in printed and "| open" not in path.read_text()
    )


def test_a_run_and_its_recovery_are_one_killed_run():
    ledger = RunLedger.recovering(STATES["open"][0], "run.md")
    ledger.add(allowance_entry(ledger.allowance, ledger.steps + 1, NOON))
    ledger.end("killed")
    judged = verdict(b"".join(ledger.render()))
    assert [(each.number, each.ended, each.spent.nano_usd) for each in judged.runs] == [(1, "killed", 150_000_000)]
    assert (judged.standing, judged.at_most_nano, judged.marked.assumed_nano) == (
        Standing.NOTED,
        150_000_000,
        42_600_000,
    )
    assert [found.message for found in judged.findings] == [
        "run 1 was killed; what it may have had in flight was charged in full"
    ]


def test_a_raise_is_not_reported_as_an_edit_and_an_edit_before_it_still_is():
    ledger = start(formatted(GOOD.replace(b"default 0.20", b"default 1.00")))
    ledger.raise_limits(Limits.parse(3), "ana", NOON)
    ledger.end("closed")
    assert notes(b"".join(ledger.render())) == ["budget was changed from 0.2 to 1 before run 2"]


def test_a_flag_below_what_was_spent_earlier_is_no_overspend():
    assert verdict(live([], opening=GOOD, max_usd="0.01", facts=refused())).standing is Standing.STOPPED


def test_an_assumed_call_that_takes_several_rows_is_assumed_whole():
    entry = call(6, written=4000, fee=10_000_000, state="assumed")
    marked = verdict(run(SESSION, [entry, call(7, written=4000)])).marked
    assert (marked.assumed, marked.assumed_nano) == (1, entry.amount.nano_usd)


def test_the_table_by_model_follows_record_and_fmt_and_its_removal_is_noted(tmp_path):
    path = tmp_path / "run.md"
    api.init(path, max_usd=2)
    api.record(path, row(Model="a|b"))
    document = path.read_bytes()
    assert b"| a\\|b | 1 | $0.1000 |" in document and problems(document) == []
    path.write_bytes(document.replace(b"| 1 | $0.1000 |", b"| 1 | $0.0001 |\n| m | 0 | $0 |"))
    assert (command("check", path)[0], command("fmt", path)[0], path.read_bytes()) == (1, 0, document)
    assert "unchecked" in notes(document.replace(b"<!--spendgate:by-model-->", b""))[0]


@pytest.mark.parametrize("where", [b"| 40 |", b"assert spent", b"# Spend ledger"])
def test_conflict_markers_are_one_error_that_names_them(where, tmp_path):
    (tmp_path / "run.md").write_bytes(GOOD.replace(where, b"<<<<<<< HEAD\n=======\n>>>>>>> main\n" + where))
    line = GOOD[: GOOD.index(where)].count(b"\n") + 1
    for name in ("check", "gate", "report"):
        code, printed = command(name, tmp_path / "run.md")
        assert (code, printed.count("\n")) == (2, 1) and f"line {line} is one of Git's conflict markers" in printed
    assert problems(GOOD + b"\n```diff\n<<<<<<< HEAD\n>>>>>>> main\n```\n") == []


@pytest.mark.parametrize("cell", ["18.500", "18,500", "18.5k"])
def test_an_ambiguous_count_is_named_with_its_cell(session, cell):
    assert command("record", session, *(f"{k}={v}" for k, v in row(tokens=cell).items()))[0] == 2
    session.write_bytes(SESSION.replace(b"18500", cell.encode()))
    for name in ("check", "gate", "report"):
        code, printed = command(name, session)
        assert code == 1 and "exhausted" not in printed
        assert all(part in printed for part in (f'"{cell}", which is ambiguous', "InputTok", "read code"))
    with pytest.raises(SpendgateError, match="ambiguous"):
        start(session.read_bytes())


def test_an_estimate_from_python_is_never_ambiguous(session):
    assert api.record(session, row(tokens=123.125))
    assert problems(session.read_bytes()) == []


def test_an_export_claims_nothing_of_refusals_or_of_a_program():
    ledger = RunLedger(None, Limits.parse(1), run_id="budget team", started=NOON, name="team")
    ledger.end("closed")
    judged = verdict(b"".join(ledger.render()))
    assert wording.headline(judged) == "no call is recorded"
    assert dict(wording.statements(judged))["calls"] == "0 sent, 0 lowered, refusals not recorded"


def test_a_call_that_could_not_be_bounded_is_not_blamed_on_the_cap():
    bound = BindingLimit.of({"budget": "team", "limit": "max_usd", "step": 1}, "run")
    judged = verdict(live(max_usd=5, facts={"refusals": 1, "bound": bound}))
    assert dict(wording.statements(judged))["bound"] == "a call whose cost could not be bounded"
    assert judged.is_bound_elsewhere


def test_a_summary_of_several_ledgers_says_which_could_have_unmetered_calls():
    summary = as_markdown(report(GOOD, STATES["unfenced"][0]))
    assert "| 1.md | ✅ Within limits |" in summary
    assert "| 2.md | ✅ Within limits, as far as its calls were metered |" in summary
    assert "Within limits: 1; within limits, as far as its calls were metered: 1" in summary
    page = as_page(report(GOOD, STATES["unfenced"][0]))
    assert "Within limits, as far as its calls were metered</strong>" in page
