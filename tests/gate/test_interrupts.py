"""Ctrl-C at random moments leaves no hold and no lock behind."""

import random
import signal
from contextlib import suppress
from decimal import Decimal
from functools import partial

import httpx2
import openai
import pytest

import spendgate
from spendgate.budgets.amounts import NOTHING
from spendgate.testing import FakeCore, Request
from tests.gateway.live_run import CHAT, value


@pytest.fixture
def interrupt_in():
    """Yields the function that has Ctrl-C arrive after so many seconds."""
    real = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.signal(signal.SIGALRM, real)


def keep_interrupting(interrupt_in, work, times, longest_s):
    dice = random.Random(7)
    for _ in range(times):
        with suppress(KeyboardInterrupt):
            try:
                interrupt_in(dice.uniform(1e-6, longest_s))
                while signal.getitimer(signal.ITIMER_REAL)[0]:  # One that lands in a finaliser is swallowed.
                    work()
            finally:
                interrupt_in(0)


@pytest.mark.timeout(120, method="thread")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kept_in", ["memory", "ledger", "store"])
def test_between_a_hold_and_its_settlement(interrupt_in, tmp_path, kept_in):
    spendgate.NamedBudgets().set("team", max_usd=100)
    options = {"memory": {}, "ledger": {"ledger": tmp_path / "run.md"}, "store": {"parent": "team"}}[kept_in]
    with spendgate.budget(max_usd=100, **options) as outer, spendgate.budget(max_usd=100) as run:
        keep_interrupting(interrupt_in, lambda: run.spend("0.000001"), 600, 0.001)
        run.spend("0.000001")
        assert run._run.budget.held == outer._run.budget.held == NOTHING
        assert run.spent == outer.spent == 100 - run.remaining
    if kept_in == "ledger":
        assert value(tmp_path / "run.md") == run.spent
    if kept_in == "store":
        assert spendgate.NamedBudgets().get("team").spent.usd == run.spent


@pytest.mark.timeout(120, method="thread")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_in_an_sdks_call(interrupt_in):
    """Without sockets, as Ctrl-C can also leave an HTTP library's own pool locked."""
    provider = FakeCore()

    def answer(request):
        reply = provider.handle(Request(request.method, request.url.path, dict(request.headers), request.read()))
        return httpx2.Response(reply.status, headers=reply.headers, content=reply.body)

    with spendgate.budget(max_usd=100) as run:
        http = httpx2.Client(transport=httpx2.MockTransport(answer))
        client = run.instrument(
            openai.OpenAI(base_url="http://127.0.0.1:9/v1", api_key=provider.keys["openai"], http_client=http)
        )
        call = partial(client.chat.completions.create, **CHAT, max_tokens=100)
        call()
        keep_interrupting(interrupt_in, call, 300, 0.005)
        assert run._run.budget.held == NOTHING
        assert run.spent >= provider.bill > Decimal(0)
