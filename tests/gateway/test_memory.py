"""A request is freed as soon as it has been answered, and not only by the garbage collector."""

import asyncio
import gc
import socket

import httpx2
import pytest

from spendgate.budgets.amounts import Limits
from spendgate.gate.exchange import Exchange
from spendgate.gateway.server import Gateway, only_token
from spendgate.metering.meter import Meter
from spendgate.providers.upstreams import read_upstreams
from spendgate.runs.run import open_run
from tests.gateway.live_run import CHAT


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("stream", [False, True])
async def test_answered_and_refused_calls_leave_nothing_to_collect(provider, no_collector, stream):
    def exchanges():
        return sum(type(each) is Exchange for each in gc.get_objects())

    before, budget = exchanges(), open_run(Limits.parse(max_usd=1, max_model_calls=3)).budget
    gateway = Gateway(read_upstreams(provider.env), Meter(), only_token("token", budget))
    await gateway.start(listener := socket.create_server(("127.0.0.1", 0)))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/t/token/openai/v1/chat/completions"
    async with httpx2.AsyncClient(headers={"authorization": "Bearer token"}) as client:
        statuses = [(await client.post(url, json=CHAT | {"stream": stream})).status_code for _ in range(6)]
    await gateway.stop(0)
    await asyncio.sleep(0)
    assert (statuses, exchanges()) == ([200] * 3 + [403] * 3, before)
