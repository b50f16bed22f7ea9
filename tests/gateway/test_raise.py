"""At the cap: `spendgate raise`, `--at-cap wait` and `--stop-at-usd`."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx2
import pytest

from spendgate.budgets.amounts import Limits
from spendgate.runs import control
from spendgate.runs.raising import RaiseRequest
from spendgate.runs.run import open_run
from spendgate.runs.status_file import live_runs
from spendgate.testing import Reply, ToolCall
from tests.gateway.live_run import CHAT, MESSAGE, eventually, value

CENT_CALL = {**CHAT, "max_tokens": 1000}


@pytest.fixture(autouse=True)
def _full_replies(provider):
    provider.reply = Reply(tokens=1000)


def spend_all(run):
    while (reply := run.post(json=CENT_CALL)).is_success:
        pass
    return reply


def status(spendgate):
    return json.loads(spendgate("status", "--json").stdout)[0]


def paste(line, tmp_path):
    command = line[line.index("spendgate", len("spendgate")) :]
    return subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)


def test_a_refused_agent_goes_on_after_the_command_that_its_owner_is_shown(start, provider, spendgate, tmp_path):
    run = start("--max-usd", "0.03")
    assert "spendgate raise" not in spend_all(run).text
    assert "max_usd raised from $0.03 to $0.06" in paste(run.read_until("spendgate raise"), tmp_path).stdout
    spend_all(run)
    assert run.finish() == 3
    assert Decimal("0.05") < provider.bill == run.spent <= Decimal("0.06")
    checked = spendgate("check", "run.md")
    assert (checked.returncode, "raised" in checked.stdout) == (0, True)


def test_a_call_waits_at_the_cap_and_goes_on_after_one_raise(start, provider, spendgate, tmp_path):
    run = start("--max-usd", "0.015", "--at-cap", "wait")
    run.post(json=CENT_CALL)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(run.post, json=CENT_CALL)
        notice = run.read_until("calls are waiting")
        assert spendgate("status", "--line").stdout == "$0.02 spent, $0.00 left of $0.01, waiting at its cap\n"
        assert len(provider.calls) == 1
        assert paste(notice, tmp_path).returncode == 0
        assert waiting.result().is_success
    assert (run.finish(), run.spent) == (0, provider.bill)


def test_calls_at_the_cap_keep_their_order_though_one_is_sent_again(start, provider, spendgate):
    run = start("--max-model-calls", "0", "--at-cap", "wait")

    def ask(text, timeout=30):
        return run.post(json={**CENT_CALL, "messages": [{"role": "user", "content": text}]}, timeout=timeout)

    with ThreadPoolExecutor() as pool:
        with pytest.raises(httpx2.ReadTimeout):
            ask("early", timeout=2)
        eventually(lambda: status(spendgate)["waiting"] == 0)
        late = pool.submit(ask, "late")
        eventually(lambda: status(spendgate)["waiting"] == 1)
        early = pool.submit(ask, "early")
        eventually(lambda: status(spendgate)["waiting"] == 2)
        spendgate("raise", "--max-model-calls", "1")
        assert early.result().is_success and not late.done()
        spendgate("raise", "--max-model-calls", "2")
        assert late.result().is_success


def test_the_deadline_runs_on_while_a_call_waits_and_can_be_raised(start, spendgate):
    run = start("--max-usd", "0", "--at-cap", "wait", "--deadline", "1h")
    assert "deadline raised" in spendgate("raise", "--deadline", "2h").stdout
    assert status(spendgate)["seconds_left"] > 7000
    run.finish()
    run = start("--at-cap", "wait", "--deadline", "2s")
    with pytest.raises(httpx2.HTTPError):
        run.post(json=CENT_CALL).raise_for_status()
    assert run.finish() == 124


def test_a_run_whose_call_never_got_its_raise_says_so(start):
    run = start("--max-usd", "0.001", "--at-cap", "wait")
    with pytest.raises(httpx2.ReadTimeout):
        run.post(json=CENT_CALL, timeout=2)
    assert run.finish() == 3
    assert "spendgate raise run.md --max-usd" in run.stderr


def test_what_no_raise_would_admit_is_refused_at_once(start):
    run = start("--max-usd", "1", "--at-cap", "wait")
    assert not run.post(json={**CENT_CALL, "model": "no-such-model"}, timeout=10).is_success


def test_a_stop_is_spent_in_full_by_calls_that_run_together_and_rises_with_the_cap(start, provider, spendgate):
    run = start("--stop-at-usd", "0.02", "--max-usd", "0.06")
    release = threading.Event()
    provider.reply = Reply(tokens=1000, wait_for=release)
    with ThreadPoolExecutor(5) as pool:
        posts = [pool.submit(run.post, json=CENT_CALL) for _ in range(5)]
        eventually(lambda: len(provider.calls) == 5)
        release.set()
    assert all(post.result().is_success for post in posts)
    assert "stop_at_usd $0.02" in run.post(json=CENT_CALL).text
    assert "stop_at_usd raised from $0.02 to $0.06" in spendgate("raise", "--max-usd", "0.10").stdout
    spend_all(run)
    assert run.finish() == 3
    assert Decimal("0.06") <= provider.bill == run.spent < Decimal("0.071")


@pytest.mark.parametrize(("cap", "limit"), [("6", 32_000), ("7", 32_000), ("100", 128_000)])
def test_under_a_stop_two_long_limits_do_not_take_the_room_of_six_calls(start, provider, cap, limit):
    run, release = start("--stop-at-usd", "2", "--max-usd", cap), threading.Event()
    provider.reply = Reply(wait_for=release)
    call = {**MESSAGE, "model": "claude-opus-5-6", "max_tokens": 128_000, "timeout": 30}
    with ThreadPoolExecutor(6) as pool, run.anthropic() as client:
        sent = [pool.submit(client.messages.create, **call) for _ in range(6)]
        eventually(lambda: len(provider.calls) == 6)
        release.set()
        assert all(each.result().content for each in sent)
    assert (run.finish(), [call.limit for call in provider.calls]) == (0, [limit] * 6)


def test_the_receipt_tells_of_calls_that_took_turns_and_its_remedy_lets_more_run_together(start, provider):
    def forty_calls(run, waiting):
        """Each has no output limit, and so holds $0.16. None ends before so many wait."""
        provider.reset()
        provider.reply = Reply(tokens=300, wait_for=(release := threading.Event()))
        with ThreadPoolExecutor(40) as pool, httpx2.Client(timeout=30) as client:
            url, key = f"{run.env['OPENAI_BASE_URL']}/chat/completions", run.env["OPENAI_API_KEY"]
            headers = {"authorization": f"Bearer {key}"}
            posts = [pool.submit(client.post, url, json=CHAT, headers=headers) for _ in range(40)]
            eventually(lambda: [each.waiting for each in live_runs()] == [waiting])
            release.set()
            assert all(post.result().is_success for post in posts)
        assert (run.finish(), run.spent) == (0, provider.bill)
        run.ledger.unlink()
        return run.stderr

    receipt = forty_calls(start("--max-usd", "2"), waiting=28)
    assert "28 calls waited for room under a cap" in receipt
    remedy = re.search(r"^ +(--stop-at-usd .*)$", receipt, re.MULTILINE)[1]
    assert "16 calls waited" in forty_calls(start(*remedy.split()), waiting=16)


def test_a_raised_named_budget_admits_the_tool_call_that_it_refused(start, provider, spendgate, tmp_path):
    spendgate("budget", "set", "team", "--max-tool-calls", "0")
    run = start("--budget", "team")
    provider.reply = Reply(tool_calls=[ToolCall("look", {})])
    asked = {**CENT_CALL, "tools": [{"type": "function", "function": {"name": "look"}}]}
    assert [run.post(json=asked).is_success for _ in range(2)] == [False, False]
    assert len(provider.calls) == 1
    assert "max_tool_calls of 'team' is 1" in paste(run.read_until("spendgate raise"), tmp_path).stdout
    assert run.post(json=asked).json()["choices"][0]["message"]["tool_calls"]


def test_a_closed_ledger_is_raised_by_the_line_on_its_receipt(start, provider, spendgate, tmp_path):
    run = start("--max-usd", "0.02")
    spend_all(run)
    run.finish()
    line = next(line for line in run.stderr.splitlines() if "spendgate raise run.md" in line)
    assert paste("spendgate:" + line, tmp_path).returncode == 0
    assert start().post(json=CENT_CALL).is_success
    assert value(run.ledger, "rates.budget") == Decimal("0.04")


def test_a_raise_that_cannot_be_changes_nothing(start, spendgate, tmp_path):
    assert "no run is live" in spendgate("raise", "--max-usd", "5").stderr
    assert "above the cap" in spendgate("run", "--stop-at-usd", "3", "--max-usd", "2", "--", "true").stderr
    assert "needs one beside it" in spendgate("run", "--stop-at-usd", "3", "--max-tokens", "2", "--", "true").stderr
    run = start("--max-usd", "2", "--stop-at-usd", "1")
    for flags, cause in (
        ("--max-usd 1", "cannot lower it"),
        ("--max-usd 3 --max-tokens 5", "it is unlimited"),
        ("--max-usd 3 --stop-at-usd 4", "above the cap"),
        ("--max-usd much", "dollar amount"),
        ("nonsense --max-usd 3", "neither a live run nor a file"),
    ):
        result = spendgate("raise", *flags.split())
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    command = ["spendgate", "run", "--max-usd", "1", "--", "sh", "-c", "echo; read -r line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as other:
        other.stdout.readline()
        assert "2 live runs could be meant" in spendgate("raise", "--max-usd", "3").stderr
    assert status(spendgate)["cap"]["usd"] == "2.00"
    run.finish()
    assert "raised" not in run.ledger.read_text()


ORPHAN = """
import os, subprocess, sys, time
from spendgate.budgets.amounts import Limits
from spendgate.runs import control, raising, status_file
done, report = os.pipe()
if os.fork() == 0:
    os.setsid()
    if parent := os.fork() == 0 and os.getppid():
        while os.getppid() == parent and os.path.exists(f"/proc/{parent}") and parent == os.getsid(0):
            time.sleep(0.01)
        home = {"HOME": os.environ["HOME"]}
        for target in ([], ["closed.md"]):
            subprocess.run([sys.executable, "-m", "spendgate", "raise", *target, "--max-usd", "9"], env=home)
        request = raising.RaiseRequest(Limits.parse(max_usd=9), None, "owner")
        print(control.ask(next(status_file.live_runs()).run_id, request, 30).error, file=sys.stderr, flush=True)
    os._exit(0)
os.close(report)
os.read(done, 1)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a raise needs a code")
def test_nothing_inside_a_run_can_raise_it_by_the_command_or_by_its_socket(spendgate, tmp_path):
    spendgate("init", "closed.md", "--max-usd", "1")
    result = spendgate("run", "--max-usd", "1", "--ledger", "run.md", "--", sys.executable, "-c", ORPHAN)
    assert result.stderr.count("cannot be changed from inside a run") == 3, result.stderr
    assert value(tmp_path / "run.md", "rates.budget") == value(tmp_path / "closed.md", "rates.budget") == 1


def test_where_a_process_can_leave_its_run_a_raise_needs_the_code(spendgate, tmp_path, monkeypatch):
    monkeypatch.setattr(control, "is_inside_a_run", lambda _: False)
    run = open_run(Limits.parse(max_usd=1), ledger=tmp_path / "run.md")
    with control.ControlSocket(run) as socket:
        errors = [
            control.ask(run.id, RaiseRequest(Limits.parse(max_usd=usd), None, "owner", code), 30).error
            for usd, code in ((9, ""), (9, "guess"), (2, socket.code))
        ]
        assert socket.code not in "".join(path.read_text() for path in tmp_path.glob("*.md"))
    run.close()
    assert ["needs the run's --code" in error for error in errors] == [True, True, False]
    assert value(tmp_path / "run.md", "rates.budget") == 2
