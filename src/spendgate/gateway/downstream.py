"""The gateway's side towards one client, who may leave at any moment or give up on a silent wait."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from aiohttp import web

from spendgate.budgets.amounts import Limit, nano_down, parse_usd, usd_text
from spendgate.budgets.records import Entry
from spendgate.errors import BadRequest, BudgetExceeded, DeadlineExceeded, SpendgateError, UsageError
from spendgate.gate.budget import Budget, Hold
from spendgate.gate.refusals import UnknownToken
from spendgate.gate.upstream_stops import LOWERED, refusal_headers
from spendgate.gateway.large_bodies import LARGE_BYTES, in_parts, joined
from spendgate.gateway.routes import Route
from spendgate.metering import refusals
from spendgate.metering.interface import MAX_BODY_BYTES, Reply

LEFT_HEADER = "x-spendgate-left-usd"
QUIET_WAIT_S = 40.0  # The least patient agent resends a call after 60 s without headers.
_KEEPALIVE_S = 5.0


class ClientLeft(SpendgateError):
    """If its tool calls were waiting, they are withheld, and the reply is still read on to its usage."""

    def __init__(self) -> None:
        super().__init__("the client has left")


class Downstream:
    def __init__(self, request: web.BaseRequest, route: Route) -> None:
        self.request = request
        self.route = route
        self.budget: Budget | None = None  # Set once its token is known.
        self.model = ""  # Set once its call has been read.
        self.hold: Hold | None = None  # Set once its call has one.
        self.refusal: SpendgateError | None = None  # Why its call was not sent, or its tool calls were withheld.
        self.next_chunk: Callable[[], Awaitable[bytes]] = request.content.readany
        self.wants_stream = False
        self.stream: web.StreamResponse | None = None  # Set once a status has been sent.
        self.arrived = time.monotonic()
        self._next_sign_of_life = self.arrived + QUIET_WAIT_S

    @property
    def gone(self) -> bool:
        transport = self.request.transport
        return transport is None or transport.is_closing()

    @property
    def entry(self) -> Entry | None:
        """What its call was charged, once that has settled."""
        return self.hold.entry if self.hold else None

    async def read(self) -> bytes:
        """The request's body, decompressed."""
        request = self.request
        size = request.content_length or 0
        body = []
        if size <= MAX_BODY_BYTES:
            if "expect" in request.headers and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            size = 0
            try:
                while size <= MAX_BODY_BYTES:
                    body.append(await self.next_chunk())
                    size += len(body[-1])
                    if request.content.at_eof():
                        break
            except web.RequestPayloadError:
                raise BadRequest("the body is not encoded as its headers say; send it plain or as gzip") from None
            except ConnectionError:
                raise ClientLeft from None
        if size > MAX_BODY_BYTES:
            message = f"the body is larger than {MAX_BODY_BYTES >> 20} MB once decompressed; send less at a time"
            raise BadRequest(message, {"status": 413})
        return body[0] if len(body) == 1 else await joined(body)

    async def keep_waiting(self) -> None:
        """While a call waits for room. A stream's client is shown signs of life before it would time out."""
        if self.gone:
            raise ClientLeft
        takes_events = (
            self.wants_stream
            and self.route.api != "bedrock"
            and (self.route.api != "gemini" or "sse" in self.route.query)
        )
        if takes_events and time.monotonic() >= self._next_sign_of_life:
            self._next_sign_of_life = time.monotonic() + _KEEPALIVE_S
            await self.begin(200, {"content-type": "text/event-stream", LOWERED: "maybe"})
            await self.write(refusals.keepalive(self.route.api, self.request.headers.get("user-agent", "")))

    async def begin(self, status: int, headers: Mapping[str, str]) -> None:
        if self.stream is None:
            self.stream = self._with_our_headers(web.StreamResponse(status=status, headers=headers))
            if transport := self.request.transport:
                # A client that is slow to read must not keep its hold from settling, as it may be waiting on it.
                transport.set_write_buffer_limits(high=MAX_BODY_BYTES)
            with suppress(ConnectionError):
                await self.stream.prepare(self.request)

    async def write(self, data: bytes) -> None:
        """If the client has hung up, this does nothing, and the caller reads on to the usage."""
        if data and self.stream is not None and not self.gone:
            with suppress(ConnectionError):
                await self.stream.write(data)

    async def end(self, data: bytes, *, torn: bool = False) -> web.StreamResponse:
        assert self.stream is not None
        if torn:
            await self.write(data)
            if transport := self.request.transport:
                transport.close()  # Without the closing chunk, so that the client sees the tear too.
        elif not self.gone:
            with suppress(ConnectionError):
                await self.stream.write_eof(data)
        return self.stream

    def whole(self, status: int, headers: Mapping[str, str], body: bytes) -> web.StreamResponse:
        is_large = len(body) > LARGE_BYTES
        response = web.Response(status=status, headers=headers, body=in_parts(body) if is_large else body)
        if is_large:
            response.headers["Content-Length"] = str(len(body))
        return self._with_our_headers(response)

    def _with_our_headers(self, response: web.StreamResponse) -> web.StreamResponse:
        """Say what is left, and whether the output limit was lowered: here, or at a gateway nearer the provider."""
        headers = response.headers
        if hold := self.hold:
            headers[LOWERED] = headers.get(LOWERED, "no") if hold.worst.lowered_to is None else "yes"
        if self.budget and (left := self.budget.left(Limit.USD)):
            nano = left.amount
            if theirs := headers.get(LEFT_HEADER):
                with suppress(UsageError):
                    nano = min(nano, nano_down(parse_usd(theirs, LEFT_HEADER)))
            headers[LEFT_HEADER] = usd_text(nano)
        return response

    async def _answer(self, reply: Reply, message: str) -> web.StreamResponse:
        """Give an error of our own: whole, or as the last event of a stream that has begun."""
        if self.stream is not None:
            return await self.end(
                refusals.stream_error(self.route.api, self.route.path, message, query=self.route.query)
            )
        return self.whole(reply.status, reply.headers, reply.body)

    async def refuse(self, error: SpendgateError) -> web.StreamResponse:
        user_agent = self.request.headers.get("user-agent", "")
        if isinstance(error, UnknownToken):
            reply = refusals.failure(self.route.api, 401, error.message)
        else:
            reply = refusals.refusal(self.route.api, self.route.path, error, user_agent, streamed=self.wants_stream)
        if isinstance(error, BudgetExceeded | DeadlineExceeded | UnknownToken):
            reply.headers.update(refusal_headers(error.message))
        if (entry := self.entry) and entry.state != "unsent":  # Its tool calls are withheld.
            reply.headers.update(refusal_headers(error.message, entry.lines))
        return await self._answer(reply, error.message)

    async def fail(self, status: int, message: str) -> web.StreamResponse:
        return await self._answer(refusals.failure(self.route.api, status, message), message)
