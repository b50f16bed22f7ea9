"""Each agent's requests, sent through `spendgate run` and judged by the provider's bill."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx2
import pytest

from spendgate.testing import Reply
from tests.agents.ledgers import call_rows, spent
from tests.agents.shapes import SHAPES, VARIABLES, claude, claude_title
from tests.gateway.live_run import LiveRun, eventually


@pytest.fixture
def run_with(tmp_path):
    runs = []

    def run_with(env):
        runs.append(LiveRun(tmp_path, ["--max-usd", "2"], {**os.environ, **env}))
        return runs[-1]

    yield run_with
    for run in runs:
        with run.process:
            run.process.kill()


@pytest.fixture(scope="module")
def client():
    with httpx2.Client(timeout=60) as client:
        yield client


def send(client, run, shape, body, login=None, headers=()):
    url_variable, key_variable = VARIABLES[shape.api]
    key = login or run.env[key_variable]
    auth = {"x-goog-api-key": key} if shape.api == "gemini" else {"authorization": f"Bearer {key}"}
    return client.post(
        run.env[url_variable] + shape.path, json=body, headers={**shape.headers, **auth, **dict(headers)}
    )


@pytest.mark.parametrize("name", SHAPES)
def test_a_loop_is_admitted_under_two_dollars_and_ends_there(client, run_with, provider, name):
    shape, run = SHAPES[name], run_with(provider.env)
    provider.reply = Reply(tokens=8000, chunk_tokens=2000)

    for turns in range(40):
        reply = send(client, run, shape, shape.body(turns))
        if reply.status_code != 200:
            break

    assert turns >= 3
    assert (reply.status_code, run.finish()) == (shape.stops_at, 3)
    assert "budget exhausted at step" in reply.text
    assert Decimal(1) < provider.bill <= 2
    assert spent(run.ledger) == provider.bill
    assert {row["Label"] for row in call_rows(run.ledger)} == {shape.label}


@pytest.mark.parametrize("name", ["claude", "codex", "gemini"])
def test_without_a_key_the_agents_own_login_is_forwarded_and_metered(client, run_with, provider, name):
    shape = SHAPES[name]
    run = run_with({variable: value for variable, value in provider.env.items() if variable.endswith("_URL")})

    if name == "claude":  # It knocks first, with no credential.
        client.head(run.env["ANTHROPIC_BASE_URL"] + "/api/hello")
    assert send(client, run, shape, shape.body(0), login=provider.keys[shape.api]).status_code == 200

    assert run.finish() == 0
    assert spent(run.ledger) == provider.bill > 0
    assert f"the agent held the {shape.api} credential" in run.stderr


def test_a_title_a_turn_and_five_sub_agents_that_each_ask_for_more_than_the_cap_all_finish(client, run_with, provider):
    run, release = run_with(provider.env), threading.Event()
    provider.reply = Reply(tokens=2000, chunk_tokens=500, wait_for=release)
    requests = [(claude_title(), {}), (claude(0), {})]
    requests += [(claude(0, f"Study part {n}"), {"x-claude-code-agent-id": f"a{n}"}) for n in range(5)]

    with ThreadPoolExecutor(len(requests)) as pool:
        calls = [pool.submit(send, client, run, SHAPES["claude"], body, None, headers) for body, headers in requests]
        eventually(lambda: len(provider.calls) >= 2)
        time.sleep(0.5)
        sent_at_once = len(provider.calls)
        release.set()
        replies = [call.result() for call in calls]

    assert sent_at_once < 7
    assert all('"end_turn"' in reply.text for reply in replies)
    assert run.finish() == 0
    assert [call.usage.output for call in provider.calls] == [2000] * 7
    assert spent(run.ledger) == provider.bill <= 2
    assert sorted(row["Label"] for row in call_rows(run.ledger)) == ["", "", *(f"agent a{n}" for n in range(5))]
