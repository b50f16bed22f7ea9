"""What check, fmt, eval and explain print, and how they exit."""

import json
import re
import shlex
from pathlib import Path

import pytest

from spendgate.cli import main
from tests.vmark.documents import BILL, sheet

ROOT = Path(__file__).parents[2]
STALE = BILL.replace("|   4 |", "|   8 |")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in process, with the document in d.md and the scenario in s.json."""
    monkeypatch.chdir(tmp_path)

    def run(command, document=BILL, scenario="{}"):
        Path("d.md").write_text(document)
        Path("s.json").write_text(scenario)
        return main(command.split()), *capsys.readouterr()

    return run


def test_the_example_ledger(spendgate):
    folder = ROOT / "examples/ledger"
    assert spendgate("check", "session.md", cwd=folder).returncode == 0
    assert spendgate("eval", "session.md", "--get", "calls.spent", cwd=folder).stdout == "0.4266\n"
    result = spendgate("eval", "--scenario", "tight.json", "session.md", cwd=folder)
    assert result.returncode == 1
    assert result.stdout.splitlines() == [
        "rates.budget     0.4",
        "calls.spent      0.4266",
        "calls.remaining  -0.0266",
        "calls.Cost       0.1268, 0.0196, 0.0543, 0.0279, 0.198",
        "scenario: tight.json",
        "  rates.budget  0.4  scenario  (default 2)",
    ]
    assert result.stderr.splitlines() == [
        "  ASSERT  #calls   spent <= rates.budget",
        "          0.4266 <= 0.40   is false under scenario (holds on defaults)",
    ]


def test_the_manuals_example(spendgate, tmp_path):
    page = (ROOT / "docs/language.md").read_text()
    (tmp_path / "order.md").write_text(re.search(r"(?s)````markdown\n(.*?)````", page)[1])
    steps = re.search(r"(?s)```console\n(.*?)```", page)[1].split("$ spendgate ")[1:]
    assert len(steps) == 4
    for step in steps:
        command, _, expected = step.partition("\n")
        assert spendgate(*shlex.split(command)).stdout == expected


def test_a_scenario_comes_from_stdin_and_its_numbers_are_exact(spendgate, tmp_path):
    (tmp_path / "d.md").write_text(BILL)
    result = spendgate("eval", "d.md", "--get=cap", "--scenario", "-", input='{"cap": 12345678901234567.89}')
    assert (result.returncode, result.stdout) == (0, "12345678901234567.89\n")


def test_check_reports_stale_figures(run):
    code, out, _ = run("check d.md", STALE)
    assert code == 1
    assert out.splitlines() == [
        "d.md",
        "",
        "  STALE   shop.Net        · bolts                     10.00 ≠ 20.00      Qty * Price",
        "  STALE   shop.total                                 $16.50 ≠ $26.50     SUM(Net)",
        "  STALE   shop.left                                   $3.50 ≠ -$6.50",
        "  STALE   2 prose anchors bound to the values above",
        "",
        "  ASSERT  #shop           total <= cap",
        "          26.50 <= 20.00   is false",
        "",
        "  6 problems (5 stale, 1 error)",
    ]


def test_check_lays_out_each_finding_in_order(run):
    rules = "C = A + 1\nD = B / 2\nu = Bb\nu = 1\nv = B\na = b\nb = c\nc = a\nt = 1 / 0\nbb = 1"
    text = sheet(rules, "one | 1/2/2030 | $1", "two | 13/2/2030 | 2", head="K | A | B | C | D")
    assert run("check d.md", text + "<!--vmark=x-->")[1].split("\n\n")[1:] == [
        "  TYPE    s.t               division by zero",
        "  DUP     s.u               `u` is already defined in this scope\n"
        "          the first binding wins; delete or rename one of them",
        "  UNDEF   s.u               unknown name `Bb`\n          did you mean `B`?",
        "  VECTOR  s.v               `B` is a column, not a value.\n          Wrap it in an aggregate: SUM(B)",
        '  UNIT    s.B             · two                   "2"\n          column mixes units: $ and (none)',
        '  DATE    s.A             · one                   "1/2/2030"\n'
        "          Dates must be ISO 8601 calendar dates: YYYY-MM-DD.\n"
        "          Ambiguous: 2030-02-01 or 2030-01-02, 30 days apart. Fix by hand.",
        '  DATE    s.A             · two                   "13/2/2030"\n'
        "          Dates must be ISO 8601 calendar dates: YYYY-MM-DD.\n"
        "          Unambiguous — `spendgate fmt --fix-dates` rewrites it to 2030-02-13.",
        "  NOTE    s.C             · 2 rows not verified (upstream DATE errors)",
        "  CYCLE   s.a → s.c → s.b → s.a",
        "  ANCHOR  .                 malformed anchor comment — expected "
        "`<!--vmark=sheet.name-->` or `<!--vmark=sheet.name|rule-->`",
        "  WARN    s.bb              defined and never read — did you mean `b`?",
        "  PRECISION s.D               `B / 2` has no derivable precision\n"
        "            declare the width: `D precision N = …`",
        "  10 problems (0 stale, 10 errors)\n",
    ]


def test_fmt_repairs_what_it_can(run):
    assert run("fmt d.md") == (0, "d.md: unchanged\n", "")
    assert run("fmt d.md", sheet("unread = 1"))[0] == 0
    code, out, _ = run("fmt d.md", STALE)
    assert (code, out.splitlines()[0]) == (1, "d.md: updated 1 cell, 2 anchors")
    assert out.endswith("  1 problem (0 stale, 1 error)\n")
    assert "**-$6.50**" in Path("d.md").read_text()


def test_explain(run):
    assert run("explain d.md #shop", "```vmark\nk = 1\n```\n" + BILL + sheet("x = 1"))[1].splitlines() == [
        "document scope",
        "  k = 1",
        "",
        "#shop",
        "  inputs:  Item, Qty, Price",
        "  rules:",
        "    Net = Qty * Price   precision 2 (derived)",
        "  scalars:",
        "    total = SUM(Net)     precision 2 (derived)",
        "    left = cap - total   precision 2 (derived)",
        "  params:",
        "    cap   precision 2   default 20.00",
        "  order:   Net → cap → total → left",
        "  assertions:",
        "    total <= cap",
        "",
    ]


def test_eval_fails_on_what_it_cannot_verify(run):
    code, out, err = run("eval d.md --get total", BILL.replace("|   4 |", "| 1,200 |"))
    assert (code, out) == (1, "")
    assert "shop.Qty, row 1 (bolts)" in err and "ambiguous" in err
    assert run("eval d.md", sheet("assert 1 <"))[0] == 1
    assert run("eval d.md", sheet("x = 1 [kg]"))[0] == 1


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("check d.md", "files summary"),
        ("fmt d.md", "files summary"),
        ("eval d.md --scenario s.json", "file scenario values units assertions charts"),
        ("explain d.md", "file documentScope sheets"),
        ("eval gone.md", "error"),
    ],
)
def test_the_json_envelope(run, command, keys):
    code, out, _ = run(f"{command} --json", STALE)
    answer = json.loads(out)
    assert out == json.dumps(answer, indent=2, ensure_ascii=False) + "\n"
    assert list(answer) == ["command", "visimark", "status", "spendgate", *keys.split()]
    assert answer["status"] == ["ok", "problems", "error"][code]


def test_findings_and_assertions_in_json(run):
    code, out, _ = run("check d.md gone.md --json", STALE)
    first, second = json.loads(out)["files"]
    assert (code, second["error"]["code"]) == (2, "READ")
    assert first["findings"][0] == {
        "code": "STALE",
        "class": "problem",
        "location": {"file": "d.md", "sheet": "shop", "name": "Net", "row": "bolts"},
        "details": {"stored": "10.00", "computed": "20.00", "formula": "Qty * Price"},
    }
    code, out, err = run("eval d.md --json --scenario s.json --get Net", STALE)
    assert (code, err, json.loads(out)["values"]) == (1, "", {"Net": ["20", "6.5"]})
    assert json.loads(out)["assertions"] == [
        {
            "sheet": "shop",
            "source": "assert total <= cap",
            "holds": False,
            "operands": {"total": "26.50", "cap": "20.00"},
            "substituted": "26.50 <= 20.00",
            "defaults": "fail",
        }
    ]


TWO_SHEETS = BILL + sheet("param cap precision 0 = default 1\nparam tax precision 2 = default 5%")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check gone.md", "cannot read gone.md"),
        ("check", "the following arguments are required"),
        ("eval d.md d.md", "unexpected argument d.md"),
        ("check d.md --x", "unknown option --x"),
        *(
            (f"{name} d.md --scenario s.json", "--scenario is only valid with eval")
            for name in ("check", "fmt", "explain")
        ),
        ("eval d.md --get Qty", "no value named Qty"),
        ("eval d.md --get cap", "cap is ambiguous: shop.cap, s.cap"),
        ("eval d.md --scenario gone.json", "cannot read scenario gone.json"),
        ("explain d.md #t", "no sheet #t"),
    ],
)
def test_misuse_exits_2(run, command, message):
    code, out, err = run(command, TWO_SHEETS)
    assert (code, out) == (2, "")
    assert err.startswith(f"spendgate: {message}")


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("[]", "scenario s.json is not a JSON object"),
        pytest.param("[" * 100_000, "scenario s.json is not a JSON object", id="deep"),
        ('{"tax": "1%", "s.tax": "2%"}', "scenario key s.tax is given twice"),
        ('{"cap": "1"}', "scenario key cap is ambiguous: shop.cap, s.cap"),
        ('{"total": "1"}', "scenario key total is a rule, not a param"),
        ('{"shop.Qty": "1"}', "scenario key shop.Qty is a column, not a param"),
        ('{"tux": "1"}', "scenario key tux names no param; did you mean tax?"),
        ('{"\\u001b\\ud800": "1"}', "scenario key \\u001b\\ud800 names no param"),
        ('{"s.cap": "1,5"}', "scenario value for s.cap is not a number: 1,5"),
        ('{"s.cap": 1e999999}', "scenario value for s.cap is not a number: 1e999999"),
        ('{"s.cap": NaN}', "scenario value for s.cap is not a number: NaN"),
        ('{"tax": "0.05"}', 'tax is a percent; write "5%"'),
        ('{"tax": "1.5%"}', "scenario value for tax has 3 decimals; tax declares 2"),
    ],
)
def test_a_bad_scenario_exits_2(run, scenario, message):
    code, out, err = run("eval d.md --scenario s.json", TWO_SHEETS, scenario)
    assert (code, out) == (2, "")
    assert err.startswith(f"spendgate: {message}")


@pytest.mark.parametrize("command", ["check", "fmt", "eval", "explain", "check --json", "eval --json"])
def test_a_document_cannot_drive_the_terminal(run, command):
    controls = "\x1b\x07\x9b\u202e"
    _, out, err = run(f"{command} d.md", sheet(f'x = "{controls}"\nassert x == ""\nassert "{controls}" == ""'))
    assert not set(controls) & set(out + err)
    assert r"\u001b\u0007\u009b\u202e" in out
