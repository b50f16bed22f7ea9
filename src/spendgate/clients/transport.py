"""HTTP clients that hold every request against a budget before their inner client sends it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar

import httpx2

from spendgate.clients.binding import Binding
from spendgate.clients.current import covers
from spendgate.clients.streams import AsyncRelay, BlockingRelay, read_in_time
from spendgate.errors import CredentialError
from spendgate.gate.budget import Budget
from spendgate.gate.exchange import Exchange, run_blocking
from spendgate.gate.outages import NO_ANSWER, UpstreamDown
from spendgate.metering import refusals

_NEVER_CONNECTED = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,  # A proxy would not open the tunnel.
    httpx2.UnsupportedProtocol,
    httpx2.LocalProtocolError,  # A header that cannot be sent, such as a key that ends in a line break.
    CredentialError,
)
_FRAMING = (b"content-length", b"content-encoding", b"transfer-encoding")


class _Metering(ABC):
    """The steps of a metered request, written once. In the blocking client, none of its awaits ever suspends."""

    blocking: ClassVar[bool]
    relay: ClassVar[type[BlockingRelay | AsyncRelay]]
    inner: Any
    binding: Binding

    def build_request(self, *args: Any, **options: Any) -> httpx2.Request:
        request: httpx2.Request = self.inner.build_request(*args, **options)
        return request

    @abstractmethod
    async def _send_through(self, inner: Any, request: httpx2.Request, **options: Any) -> httpx2.Response: ...

    @abstractmethod
    async def _read(self, reply: httpx2.Response, budget: Budget) -> bytes:
        """The whole body, unless the budget's deadline comes first."""

    async def _send(self, request: httpx2.Request, stream: bool, options: dict[str, Any]) -> httpx2.Response:
        binding, inner = self.binding, self.inner
        budget = binding.budget()
        while isinstance(inner, _Metering) and covers(budget, inner.binding.budget()):
            inner = inner.inner  # Instrumented twice: a budget is charged once.
        options["follow_redirects"] = False
        send: Callable[..., Awaitable[httpx2.Response]] = partial(self._send_through, inner, **options)
        with binding.guard(budget):
            exchange = binding.open(budget, request)
            if exchange is None:
                return await send(request, stream=stream)

            async def free_request(path: str, body: bytes, patience_s: float) -> tuple[int, bytes]:
                free = _with_body(request, body, budget, exchange.base_url + path, patience_s)
                free.method = "POST" if body else "GET"
                with suppress(httpx2.HTTPError):
                    reply = await send(await binding.signed(free))
                    return reply.status_code, reply.content
                return NO_ANSWER

            with _closing_on_error(exchange):
                exchange.blocking = self.blocking
                try:
                    await exchange.ask_upstream(inner, request.headers, free_request)
                    body = await exchange.admit(free_request)
                except UpstreamDown as error:
                    return _unavailable(exchange, request, error)
                while True:
                    sent_at = time.perf_counter()
                    reply = await send(await binding.signed(_with_body(request, body, budget)), stream=True)
                    reader = exchange.replied(reply.status_code, reply.headers)
                    if reader.streamed:
                        break
                    content = await self._read(reply, budget)
                    if not (amended := exchange.amended(reply.status_code, content)):
                        reader.feed(content)
                        await exchange.finish()
                        if reader.refusal:
                            raise reader.refusal
                        return reply
                    body = amended
                response = _relayed(reply, self.relay(exchange, reader, reply, partial(binding.guard, budget), sent_at))
                if not stream:
                    await self._read(response, budget)
                return response


class MeteredClient(_Metering, httpx2.Client):
    blocking, relay = True, BlockingRelay
    inner: httpx2.Client

    def __init__(self, inner: httpx2.Client, binding: Binding) -> None:
        super().__init__(transport=httpx2.BaseTransport(), timeout=inner.timeout, trust_env=False)
        self.inner, self.binding = inner, binding

    def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        return run_blocking(self._send(request, stream, options))

    async def _send_through(self, inner: httpx2.Client, request: httpx2.Request, **options: Any) -> httpx2.Response:
        return inner.send(request, **options)

    async def _read(self, reply: httpx2.Response, budget: Budget) -> bytes:
        return read_in_time(reply, budget)

    def close(self) -> None:
        super().close()
        self.inner.close()


class AsyncMeteredClient(_Metering, httpx2.AsyncClient):
    blocking, relay = False, AsyncRelay
    inner: httpx2.AsyncClient

    def __init__(self, inner: httpx2.AsyncClient, binding: Binding) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport(), timeout=inner.timeout, trust_env=False)
        self.inner, self.binding = inner, binding

    async def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        return await self._send(request, stream, options)

    async def _send_through(
        self, inner: httpx2.AsyncClient, request: httpx2.Request, **options: Any
    ) -> httpx2.Response:
        return await inner.send(request, **options)

    async def _read(self, reply: httpx2.Response, budget: Budget) -> bytes:
        async with asyncio.timeout(budget.time_left()):
            return await reply.aread()

    async def aclose(self) -> None:
        await super().aclose()
        await self.inner.aclose()


@contextmanager
def _closing_on_error(exchange: Exchange) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if isinstance(error, _NEVER_CONNECTED):
            exchange.never_connected()
        exchange.close()
        raise


def _with_body(
    request: httpx2.Request, body: bytes, budget: Budget, url: str | None = None, patience_s: float | None = None
) -> httpx2.Request:
    """The request with this body, and with no time-out longer than the deadline allows."""
    extensions = request.extensions
    waits = [wait for wait in (budget.time_left(), patience_s) if wait is not None]
    if waits:
        longest = max(0.001, min(waits))
        timeouts = extensions.get("timeout", {})
        clipped = {step: min(timeouts.get(step) or longest, longest) for step in ("connect", "write", "read", "pool")}
        extensions = {**extensions, "timeout": clipped}
    if url is None and not isinstance(request.stream, httpx2.ByteStream):  # An upload, which passes unread.
        request.extensions = extensions
        return request
    content = httpx2.ByteStream(body)  # Given as `content`, it would cost a tenth of a millisecond in header checks.
    sent = httpx2.Request(
        request.method, url or request.url, headers=request.headers, stream=content, extensions=extensions
    )
    sent.headers["content-length"] = str(len(sent.read()))
    return sent


def _unavailable(exchange: Exchange, request: httpx2.Request, error: UpstreamDown) -> httpx2.Response:
    """In an outage, a 503 that the SDK retries as it would the provider's."""
    reply = refusals.failure(exchange.api, 503, f"the call was not sent: {error.message}")
    return httpx2.Response(reply.status, headers=reply.headers, content=reply.body, request=request)


def _relayed(reply: httpx2.Response, relay: BlockingRelay | AsyncRelay) -> httpx2.Response:
    headers = [header for header in reply.headers.raw if header[0].lower() not in _FRAMING]
    relay.start()
    return httpx2.Response(
        reply.status_code, headers=headers, stream=relay, request=reply.request, extensions=reply.extensions
    )
