"""An upstream that stops answering is given up on, and its call is charged in full."""

import asyncio
import socket

import httpx2
import pytest

from spendgate.budgets.amounts import Limits
from spendgate.gate.events import Settled
from spendgate.gateway import forwarder
from spendgate.gateway.server import Gateway
from spendgate.metering.meter import Meter
from spendgate.providers.upstreams import read_upstreams
from spendgate.runs.run import open_run
from spendgate.testing import Reply

CHAT = {"model": "gpt-4o", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def run():
    """A budget, which also counts its calls that were charged their hold."""
    budget = open_run(Limits.parse(max_usd=1)).budget
    budget.assumed = 0

    def count(event):
        budget.assumed += event.entry.state == "assumed"

    budget.listen(count, Settled)
    return budget


@pytest.fixture
async def call(provider, run, monkeypatch):
    async def authorize(_):
        return run

    monkeypatch.setattr(forwarder, "SILENCE_S", 0.6)
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    gateway = Gateway(read_upstreams(provider.env), Meter(), authorize)
    await gateway.start(listener)
    async with httpx2.AsyncClient(timeout=30) as client:
        headers = {"authorization": "Bearer token", "anthropic-version": "2023-06-01"}
        yield lambda name="openai", path="/v1/chat/completions", **fields: client.post(
            f"{url}/{name}{path}", json=CHAT | fields, headers=headers
        )
    await gateway.stop(0)


@pytest.mark.parametrize("reply", [Reply(delay_s=60), Reply(stall_after=0)], ids=["before its headers", "in its body"])
async def test_a_silent_upstream_is_answered_for_and_charged_in_full(provider, run, call, reply):
    provider.queue(reply)
    response = await call()
    assert (response.status_code, run.assumed, run.held.nano_usd) == (502, 1, 0)
    assert "broke off (SocketTimeoutError)" in response.text
    assert run.spent.nano_usd >= provider.bill * 10**9 > 0
    assert (await call()).status_code == 200


async def test_a_stream_that_falls_silent_is_torn_and_charged_in_full(provider, run, call):
    provider.queue(Reply(tokens=50, chunk_tokens=1, stall_after=5))
    with pytest.raises(httpx2.RemoteProtocolError):
        await call(stream=True)
    assert run.assumed == 1
    assert run.spent.nano_usd >= provider.bill * 10**9 > 0


async def test_a_stream_may_last_longer_than_the_silence_while_it_keeps_coming(provider, run, call):
    provider.queue(Reply(tokens=50, chunk_tokens=1, chunk_delay_s=0.03))
    assert (await call(stream=True)).text.endswith("data: [DONE]\n\n")
    assert (run.assumed, run.spent.nano_usd) == (0, provider.bill * 10**9)


async def test_an_unstreamed_claude_call_is_waited_for_longer(provider, run, call):
    provider.queue(Reply(delay_s=1.5))
    assert (await call("anthropic", "/v1/messages", model="claude-haiku-4-5")).status_code == 200
    assert (run.assumed, run.spent.nano_usd) == (0, provider.bill * 10**9)


async def test_a_connection_is_reused_only_while_its_server_is_sure_to_keep_it(call, monkeypatch):
    opened, make = [], forwarder._socket
    monkeypatch.setattr(forwarder, "_socket", lambda address: opened.append(address) or make(address))
    monkeypatch.setattr(forwarder, "IDLE_S", 0.2)
    await call()
    await asyncio.sleep(0.3)
    await call()
    assert len(opened) == 2
