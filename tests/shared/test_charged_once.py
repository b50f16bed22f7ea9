"""A call that passes through several gateways is charged to each named budget once."""

import os
import subprocess
import sys
from decimal import Decimal

import httpx2
import pytest

from spendgate.gate import upstream_holds
from spendgate.testing import FakeProvider, Reply
from tests.shared.cluster import wait_until
from tests.shared.helpers import AGENT, new_token, set_budget, spent_and_held
from tests.shared.scripted_host import scripted_host
from tests.shared.server import Server

BLOCK = """
import openai, spendgate, contextlib
with spendgate.budget(parent="day") as run, contextlib.suppress(openai.OpenAIError):
    client = run.instrument(openai.OpenAI())
    while True:
        client.chat.completions.create(model="gpt-4o", max_tokens=100, messages=[{"role": "user", "content": "Hi"}])
"""
UNTIL_REFUSED = [sys.executable, "-c", AGENT, "50"]
# The SDK sends its one call again after a 503.
ONE_CALL = """
import openai
openai.OpenAI().chat.completions.create(model="gpt-4o", max_tokens=100, messages=[{"role": "user", "content": "Hi"}])
"""
IN_A_BLOCK = f"""
import spendgate
spendgate.instrument()
with spendgate.budget(parent="day"):
    exec({ONE_CALL!r})
"""


@pytest.fixture
def fake():
    with FakeProvider() as provider:
        provider.reply = Reply(tokens=100)
        yield provider


@pytest.fixture
def store(home):
    set_budget(path := str(home / ".local/state/spendgate/store.db"), "day", "0.005")
    set_budget(path, "day/night", "1", parent="day")
    return path


@pytest.mark.parametrize(
    "inside",
    [
        ["spendgate", "run", "--budget", "day", "--", *UNTIL_REFUSED],
        ["spendgate", "run", "--max-usd", "1", "--", "spendgate", "run", "--budget", "day/night", "--", *UNTIL_REFUSED],
        [sys.executable, "-c", BLOCK],
    ],
    ids=["a run", "a run on a child, inside a third", "a block"],
)
def test_inside_a_run_on_the_same_budget(spendgate, fake, store, inside):
    result = spendgate("run", "--budget", "day", "--", *inside, env=fake.env)
    assert spent_and_held(store, "day") == (fake.bill, 0), result.stderr
    assert Decimal("0.004") < fake.bill <= Decimal("0.005")
    assert spent_and_held(store, "day/night")[0] == fake.bill * ("day/night" in inside)


@pytest.mark.parametrize("same_store", [True, False], ids=["on the same store", "on another store"])
def test_through_a_server(spendgate, fake, store, tmp_path, same_store):
    theirs = store if same_store else str(tmp_path / "theirs.db")
    if not same_store:
        set_budget(theirs, "day", "1")
    server = Server(theirs, fake.env, [])
    try:
        env = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": new_token(theirs, "day")}
        spendgate("run", "--budget", "day", "--store", store, "--", *UNTIL_REFUSED, env=env)
    finally:
        server.stop()
    assert spent_and_held(store, "day") == spent_and_held(theirs, "day") == (fake.bill, 0)
    assert Decimal("0.004") < fake.bill <= Decimal("0.005")


def relay(url, failures):
    """Passes requests on to `url`, but answers each question with the next of `failures`: a status, or 0 for none."""

    def answer(method, path, headers, body):
        if path.endswith(upstream_holds.PATH) and failures:
            return (status, b"{}") if (status := failures.pop(0)) else None
        reply = httpx2.request(method, url + path, headers=headers, content=body, timeout=60, verify=False)
        return reply.status_code, reply.content

    return scripted_host(answer)


def python(*arguments, env):
    return subprocess.run([sys.executable, "-c", *arguments], env=os.environ | env, capture_output=True, text=True)


def settled(store):
    wait_until(lambda: not spent_and_held(store, "day")[1])
    return spent_and_held(store, "day")[0]


@pytest.mark.parametrize(("inside", "failure"), [("run", 502), ("run", 429), ("block", 0)])
def test_a_call_is_not_sent_until_the_gateway_upstream_answers(serve, spendgate, fake, store, inside, failure):
    with relay(serve(store, env=fake.env).url, failures := [failure]) as url:
        env = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": new_token(store, "day")}
        if inside == "run":
            result = spendgate("run", "--budget", "day", "--", sys.executable, "-c", ONE_CALL, env=env)
        else:
            result = python(IN_A_BLOCK, env=env)
    assert (result.returncode, failures, len(fake.calls)) == (0, [], 1), result.stderr
    assert settled(store) == fake.bill


def test_a_gateway_upstream_that_never_answers_costs_nothing(serve, spendgate, fake, store):
    with relay(serve(store, env=fake.env).url, [503] * 9) as url:
        env = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": new_token(store, "day")}
        result = spendgate("run", "--budget", "day", "--", *UNTIL_REFUSED, env=env)
    assert "the call was not sent: the spendgate gateway upstream" in result.stdout
    assert settled(store) == fake.bill == 0


@pytest.mark.parametrize(
    ("has_token", "failure"), [(False, 0), (False, 503), (True, 404), (True, 500), (True, 501)], ids=str
)
def test_another_host_is_called_whatever_it_answers(fake, store, has_token, failure):
    """Inside a run any host is asked, and a server that needs no key may be sent the run's token."""
    if has_token:
        fake.keys["openai"] = "sg-" + "0" * 48
    with relay(fake.url, failures := [failure]) as url:
        env = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": fake.keys["openai"], "SPENDGATE_RUN": "a-run"}
        result = python(IN_A_BLOCK.replace("OpenAI()", "OpenAI(max_retries=0)"), env=env)
    assert (result.returncode, failures, len(fake.calls)) == (0, [], 1), result.stderr
    assert settled(store) == fake.bill


def test_a_gateway_that_is_reached_without_a_token_is_known_by_its_earlier_answer(serve, fake, store):
    """As when an enclosing run intercepts a call that has the program's own key."""
    server, token, questions = serve(store, env=fake.env), new_token(store, "day"), []

    def answer(method, path, headers, body):
        if path.endswith(upstream_holds.PATH):
            questions.append(path)
            if len(questions) == 2:
                return 503, b"{}"
        reply = server.request(method, path, token, content=body)
        return reply.status_code, reply.content

    asks_each_time = "from spendgate.gate import upstream_holds; upstream_holds._REMEMBERED_S = 0"
    two_calls = BLOCK.replace("while True", "for _ in range(2)")
    with scripted_host(answer) as url:
        env = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "own-key", "SPENDGATE_RUN": "a-run"}
        result = python(asks_each_time + two_calls, env=env)
    assert (len(fake.calls), settled(store), len(questions)) == (2, fake.bill, 3), result.stderr


def test_only_a_whole_token_shows_a_gateway():
    token = "sg-" + "0a" * 24
    assert upstream_holds.has_token(f"http://127.0.0.1:1/t/{token}/openai/v1", {})
    assert upstream_holds.has_token("https://spend.example.com/v1", {"x-api-key": token})
    assert not upstream_holds.has_token("https://llm-sg-1.example.com/v1", {"authorization": "Bearer sk-Asg-b"})


def test_a_gateway_in_between_passes_on_a_failed_question(serve, spendgate, fake, store):
    inside = ["spendgate", "run", "--budget", "day", "--ledger", "run.md", "--", sys.executable, "-c", ONE_CALL]
    with relay(serve(store, env=fake.env).url, [502]) as url:
        env = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": new_token(store, "day")}
        result = spendgate("run", "--max-usd", "1", "--", *inside, env=env)
    assert (len(fake.calls), settled(store)) == (1, fake.bill), result.stderr
    assert "did not say which budgets" in result.stderr
