"""A long wait, on a gateway in this process so that its patience can be shortened."""

import asyncio
import socket
import threading

import anthropic
import httpx2
import pytest

from spendgate.budgets.amounts import Limits
from spendgate.gate.gate import GATE
from spendgate.gateway import downstream
from spendgate.gateway.server import Gateway
from spendgate.metering.meter import Meter
from spendgate.providers.upstreams import read_upstreams
from spendgate.runs.run import open_run
from spendgate.testing import Reply
from tests.gateway.live_run import MESSAGE

LONG = {**MESSAGE, "max_tokens": 16_000}


@pytest.fixture
async def busy(provider, monkeypatch):
    """A client, the run, and a function that lets the call that holds all its money end with so many tokens."""
    monkeypatch.setattr(downstream, "QUIET_WAIT_S", 0)
    monkeypatch.setattr(downstream, "_KEEPALIVE_S", 0)
    run = open_run(Limits.parse(max_usd="0.25")).budget

    async def authorize(token):
        return run

    gateway = Gateway(read_upstreams(provider.env), Meter(), authorize)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    await gateway.start(listener)
    release, calls = threading.Event(), []
    client = anthropic.AsyncAnthropic(base_url=url, api_key="token", max_retries=0, timeout=20)

    async def occupy(tokens):
        provider.queue(Reply(tokens=tokens, wait_for=release))
        calls.append(asyncio.create_task(client.messages.create(**LONG)))
        while not provider.calls:
            await asyncio.sleep(0.01)
        return release

    yield client, run, occupy
    release.set()
    await asyncio.gather(*calls)
    await client.close()
    await gateway.stop(1)


async def test_a_waiting_stream_gets_signs_of_life_and_then_its_reply(busy, provider):
    client, _, occupy = busy
    release = await occupy(tokens=10)
    provider.reply = Reply(text="At last")
    async with client.messages.stream(**LONG) as stream:
        assert len(provider.calls) == 1
        release.set()
        assert await stream.get_final_text() == "At last"


@pytest.mark.parametrize(("agent", "sign"), [("codex_cli_rs/0.177.4", "event: keepalive"), ("OpenAI/JS", ": waiting")])
async def test_only_codex_needs_an_event_as_its_sign_of_life(busy, agent, sign):
    client, _, occupy = busy
    await occupy(tokens=10)
    body = {"model": "gpt-4o", "input": "Hello", "stream": True}
    async with (
        httpx2.AsyncClient(headers={"authorization": "Bearer token", "user-agent": agent}) as http,
        http.stream("POST", str(client.base_url.join("/v1/responses")), json=body) as reply,
    ):
        assert await anext(reply.aiter_lines()) == sign


async def test_a_waiting_stream_that_is_refused_ends_with_the_refusal(busy, provider):
    client, _, occupy = busy
    release = await occupy(tokens=16_000)
    stream = await client.messages.create(**LONG, stream=True)
    release.set()
    with pytest.raises(anthropic.APIStatusError, match="budget exhausted at step 2"):
        await anext(stream)
    assert len(provider.calls) == 1


async def test_a_call_resent_after_its_client_timed_out_keeps_its_place(busy, provider):
    client, run, occupy = busy
    release = await occupy(tokens=10)

    async def queued(count):
        while len(GATE.waiting_under(run)) != count:
            await asyncio.sleep(0.01)

    def ask(text, timeout=20):
        body = {**LONG, "messages": [{"role": "user", "content": text}]}
        return asyncio.create_task(client.messages.create(**body, timeout=httpx2.Timeout(timeout)))

    with pytest.raises(anthropic.APITimeoutError):
        await ask("early", timeout=0.5)
    await queued(0)
    late = ask("late")
    await queued(1)
    early = ask("early")
    await queued(2)
    release.set()
    await asyncio.gather(early, late)
    sent = [request.json["messages"][0]["content"] for request in provider.requests if request.path == "/v1/messages"]
    assert sent == ["Hello", "early", "late"]
