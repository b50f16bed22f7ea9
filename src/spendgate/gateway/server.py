"""The gateway: takes a provider's API from holders of a token, and forwards only what has been held."""

import asyncio
import hmac
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import aiohttp
import msgspec
from aiohttp import web
from cachetools import LRUCache
from multidict import CIMultiDict

from spendgate.budgets.value import replace
from spendgate.errors import BadRequest, BudgetExceeded, DeadlineExceeded, SpendgateError, Unmeterable
from spendgate.gate import upstream_holds
from spendgate.gate.budget import Budget
from spendgate.gate.events import Refused
from spendgate.gate.exchange import Exchange, open_exchange
from spendgate.gate.refusals import UnknownToken
from spendgate.gate.reservation import Place
from spendgate.gateway.downstream import ClientLeft, Downstream
from spendgate.gateway.forwarder import (
    BROKEN,
    MAX_HEADER_BYTES,
    NEVER_CONNECTED,
    Forwarder,
    errors_without_keys,
    reply_headers,
    unreachable,
    without_keys,
)
from spendgate.gateway.large_bodies import LARGE_BYTES, joined
from spendgate.gateway.routes import ROUTING_HEADERS, Route, find_route
from spendgate.metering.interface import Request
from spendgate.metering.meter import Meter
from spendgate.providers.provider import Origin
from spendgate.providers.upstreams import Upstreams

Authorize = Callable[[Route], Awaitable[Budget | None]]
"""The budget that a request's token may spend from, if any."""

_REMEMBERED_PLACES = 1024
_RECOGNISED_BYTES = 512 * 1024  # A call that is sent again is recognised by so much of its end.


def only_token(token: str, budget: Budget) -> Authorize:
    """For a run's gateway, which has one token and one budget."""

    async def authorize(route: Route) -> Budget | None:
        for offered in [route.run_token] if route.run_token else route.keys.values():
            if hmac.compare_digest(offered.encode(errors="replace"), token.encode()):
                return budget
        return None

    return authorize


class Gateway:
    """Construct, `start` and `stop` it on one event loop."""

    def __init__(self, upstreams: Upstreams, meter: Meter, authorize: Authorize) -> None:
        self.own_logins: set[str] = set()  # Providers that were called on the agent's credential, not ours.
        self._upstreams = upstreams
        self._meter = meter
        self._authorize = authorize
        self._forwarder = Forwarder(upstreams.egress)
        server = web.Server(self.handle, access_log=None, max_field_size=MAX_HEADER_BYTES)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        self._calls: set[asyncio.Task[object]] = set()
        # A client that gave up waiting gets its place back when it resends.
        self._places: LRUCache[int, tuple[Downstream, Place]] = LRUCache(_REMEMBERED_PLACES)
        self._stopping = False

    async def start(self, listener: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=socket.SOMAXCONN).start()

    async def stop(self, grace_s: float) -> None:
        """Admit nothing more, give the calls in flight time to settle, and charge the rest in full."""
        self._stopping = True
        for site in self._runner.sites:
            await site.stop()
        if self._calls:
            _, unfinished = await asyncio.wait(self._calls, timeout=grace_s)
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)
        await self._runner.cleanup()
        await self._forwarder.close()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        return await self._answer(Downstream(request, self._route(request, request.raw_path)))

    async def handle_intercepted(
        self, request: web.BaseRequest, origin: Origin, run_token: str, proxy: str | None = None
    ) -> web.StreamResponse:
        """For a request that the holder of this token sent to a model host, perhaps through a proxy of its own."""
        route = self._route(request, request.rel_url.raw_path_qs, (origin, run_token))
        if proxy and (route.own_credential or origin.scheme == "https"):  # It must not be able to read a held key.
            route = replace(route, proxy=proxy)
        return await self._answer(Downstream(request, route))

    def _route(self, request: web.BaseRequest, target: str, intercepted: tuple[Origin, str] | None = None) -> Route:
        values = map(request.headers.get, ROUTING_HEADERS)
        return find_route(self._upstreams, request.method, target, intercepted, *values)

    async def _answer(self, client: Downstream) -> web.StreamResponse:
        request, route = client.request, client.route
        try:
            budget = await self._authorize(route)
            if budget is None:
                raise UnknownToken
            client.budget = budget
            if route.path.endswith(upstream_holds.PATH) and request.method == "GET":
                return await self._held_budgets(client, budget)
            if "upgrade" in request.headers and request.headers["upgrade"].lower() == "websocket":
                return await client.fail(426, "spendgate cannot meter a WebSocket; use HTTP")
            return await self._serve(client, budget)
        except (BadRequest, BudgetExceeded, DeadlineExceeded, UnknownToken) as error:
            client.budget = None if isinstance(error, UnknownToken) else client.budget
            if isinstance(error, BudgetExceeded | DeadlineExceeded):
                client.refusal = error.with_traceback(None)  # Its frames would keep the request in memory.
            return await client.refuse(error)
        except ClientLeft:
            return client.stream or web.Response(status=499)
        except SpendgateError as error:
            client.refusal = error.with_traceback(None)
            return await client.fail(503, f"the call was not sent: {self._for_client(error).message}")

    def _for_client(self, error: SpendgateError) -> SpendgateError:
        """A fault, as a client may hear of it."""
        return error

    async def _serve(self, client: Downstream, budget: Budget) -> web.StreamResponse:
        incoming, route, body = client.request, client.route, await client.read()
        upstream = route.upstream
        try:
            if route.refusal:
                raise Unmeterable(route.refusal)
            uneditable = await self._forwarder.uneditable(route, incoming.headers) if upstream.signer else ""
        except Unmeterable as refusal:
            budget.publish(Refused(refusal))
            raise
        method, path, query = incoming.method, route.path, route.query
        request = Request(
            route.api, route.base_url, method, path, query, incoming.headers, body, route.quirks, uneditable
        )
        exchange = None if route.is_free else await self._open(budget, request)
        headers = self._forwarder.headers(route, incoming.headers)
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        try:
            if exchange:
                body = await self._admit(client, exchange, body[-_RECOGNISED_BYTES:], headers)
            else:
                await self._check_token(route)
            call = exchange.call if exchange else None
            while True:
                reply = await self._forwarder.send(method, route, headers, body, call)
                try:
                    answer = await (_relay(client, exchange, reply) if exchange else _pass_on(client, reply))
                finally:
                    if not reply.closed:
                        reply.close()
                if not isinstance(answer, bytes):
                    return answer
                body = answer
        except NEVER_CONNECTED as error:
            if exchange:
                exchange.never_connected()
            client.refusal = failure = SpendgateError(unreachable(upstream, error))
            budget.publish(Refused(failure))
            return await client.fail(502, failure.message)
        except BROKEN as error:
            return await client.fail(502, f"the {upstream.name} upstream broke off ({type(error).__name__})")
        finally:
            self._calls.discard(task)
            if exchange:
                exchange.close()

    async def _open(self, budget: Budget, request: Request) -> Exchange | None:
        return open_exchange(budget, self._meter, request)

    async def _check_token(self, route: Route) -> None:
        """Before a free request. The gate does it for the others."""

    async def _admit(self, client: Downstream, exchange: Exchange, sent: bytes, headers: CIMultiDict[str]) -> bytes:
        """Get a hold, and give it back if the client or the gateway did not last as long."""
        client.model, client.wants_stream = exchange.call.model, exchange.call.streamed
        exchange.provider, exchange.for_client = client.route.upstream.name, self._for_client
        if self._places and (earlier := self._places.get(hash(sent))) and earlier[0].gone:
            exchange.place = self._places.pop(hash(sent))[1]
        exchange.while_waiting = partial(self._waiting, client, exchange.place, sent)
        free_request = partial(self._forwarder.free_request, client.route, headers)
        await exchange.ask_upstream(self._forwarder, headers, free_request)
        body = await exchange.admit(free_request)
        assert exchange.hold
        client.hold = exchange.hold
        # The reply need not wait for the listeners, who hear of its settlement in the event loop's next turn.
        exchange.hold.tell = asyncio.get_running_loop().call_soon
        if client.gone or self._stopping:
            exchange.never_connected()
            await exchange.while_waiting()
        if self._places and self._places.get(hash(sent), (None,))[0] is client:
            del self._places[hash(sent)]
        if client.route.forwards_a_key:
            self.own_logins.add(client.route.upstream.name)
        return body

    async def _held_budgets(self, client: Downstream, budget: Budget) -> web.StreamResponse:
        """For a gateway further from the provider: the named budgets that this one, or one beyond it, charges."""
        route = client.route
        await self._check_token(route)
        held = await asyncio.to_thread(upstream_holds.own_holds, budget)
        headers = self._forwarder.headers(route, client.request.headers)
        if upstream_holds.may_be_spendgate(route.base_url, headers) and not route.refusal:
            request = partial(self._forwarder.free_request, route, headers)
            held += await upstream_holds.ask(request, upstream_holds.has_token(route.base_url, headers))
        return web.Response(body=msgspec.json.encode(held), content_type="application/json")

    async def _waiting(self, client: Downstream, place: Place, sent: bytes) -> None:
        self._places[hash(sent)] = client, place
        if self._stopping:
            raise SpendgateError("the gateway is shutting down; try again")
        await client.keep_waiting()


async def _relay(client: Downstream, exchange: Exchange, reply: aiohttp.ClientResponse) -> web.StreamResponse | bytes:
    """The answer to the client, or else an amended body to send to the provider."""
    reader, content = exchange.replied(reply.status, reply.headers), reply.content
    if not reader.streamed:
        body = content.read_nowait() if content.is_eof() else await joined([each async for each in content.iter_any()])
        if amended := exchange.amended(reply.status, body):
            return amended
        reader.feed(body)
        body, client.refusal = await exchange.finish(), reader.refusal
        return await (client.refuse(reader.refusal) if reader.refusal else _whole(client, reply, body))

    upstream = client.route.upstream
    await client.begin(reply.status, reply_headers(reply, upstream))
    ready, torn = b"", False
    try:
        # The last bytes go out after the settlement, so that the client's next call finds the money free.
        while not content.at_eof() and not reader.overrun:
            await client.write(ready)
            ready = b""
            ready = errors_without_keys(await exchange.feed(await content.readany()), upstream)
    except BROKEN:
        torn = True
    if reader.overrun:
        reply.close()
    rest, client.refusal = await exchange.finish(), reader.refusal
    return await client.end(ready + errors_without_keys(rest, upstream), torn=torn)


async def _pass_on(client: Downstream, reply: aiohttp.ClientResponse) -> web.StreamResponse:
    route = client.route
    is_a_page = route.is_free and route.own_credential and client.request.method == "GET"
    if not is_a_page or reply.status in (204, 304):
        return await _whole(client, reply, await reply.content.read())
    # No held key went with it. It may be a redirect, a large download or a stream that never ends.
    await client.begin(reply.status, reply_headers(reply, route.upstream))
    with suppress(*BROKEN):
        while not client.gone and (data := await reply.content.readany()):
            await client.write(data)
        return await client.end(b"")
    return await client.end(b"", torn=True)


async def _whole(client: Downstream, reply: aiohttp.ClientResponse, body: bytes) -> web.StreamResponse:
    status, name = reply.status, client.route.upstream.name
    if 300 <= status < 400 and status != 304:
        return await client.fail(502, f"the {name} upstream answered with a redirect; set its base URL to the new one")
    if client.stream is not None:
        return await client.fail(502, f"the {name} upstream answered a waiting stream with status {status}; try again")
    if len(body) > LARGE_BYTES:
        await asyncio.sleep(0.001)  # Other calls have waited while it was decoded, and would again for this search.
    body = (without_keys if status >= 400 else errors_without_keys)(body, client.route.upstream)
    return client.whole(status, reply_headers(reply, client.route.upstream), body)
