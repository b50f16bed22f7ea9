"""The gateway of `run --server`. It meters each call as the provider's own, and sends it to the server instead."""

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from spendgate.budgets.value import replace
from spendgate.gateway.downstream import Downstream
from spendgate.gateway.forwarder import Forwarder
from spendgate.gateway.routes import Route, base_url, route_at
from spendgate.gateway.server import Authorize, Gateway
from spendgate.metering.interface import ModelCall
from spendgate.metering.meter import Meter
from spendgate.providers.egress import Egress
from spendgate.providers.provider import BEARER, KEY_HEADERS, Upstream
from spendgate.providers.served import RemoteServer
from spendgate.providers.upstreams import Upstreams


class RemoteGateway(Gateway):
    def __init__(self, upstreams: Upstreams, meter: Meter, authorize: Authorize) -> None:
        super().__init__(upstreams, meter, authorize)
        assert upstreams.server
        self._served = upstreams.server.upstreams()
        self._forwarder = _ServerForwarder(upstreams.egress, upstreams.server, self._served)

    async def _answer(self, client: Downstream) -> web.StreamResponse:
        request, route = client.request, client.route
        own = route.upstream
        if (served := self._served.get(own.provider.name)) and self._is_for_the_server(route):
            below = _whole_path(route).removeprefix(own.base_path)
            there = route_at(served, request.method, served.base_path + below, route.query, request.headers, None)
            client.route = replace(there, run_token=route.run_token, keys=route.keys, token_headers=route.token_headers)
        return await super()._answer(client)

    def _is_for_the_server(self, route: Route) -> bool:
        """Not so a call with a credential of the program's own, which goes where it would have gone without us."""
        upstream = route.upstream
        if any(field.startswith("key=") for field in route.query.split("&")):
            return False
        if route.keys:
            return not route.own_credential and (upstream.holds_credential or self._is_chosen(upstream))
        return self._is_chosen(upstream) and not route.is_free

    def _is_chosen(self, upstream: Upstream) -> bool:
        return upstream is self._upstreams[upstream.provider.name]


class _ServerForwarder(Forwarder):
    def __init__(self, egress: Egress, server: RemoteServer, served: dict[str, Upstream]) -> None:
        super().__init__(egress)
        self._server = server
        self._served = served
        self._at_server = {
            name: Upstream(each.provider, each.operator, base_url(server.url, each), each.quirks)
            for name, each in served.items()
        }

    def headers(self, route: Route, incoming: CIMultiDictProxy[str]) -> CIMultiDict[str]:
        if not self._is_served(route):
            return super().headers(route, incoming)
        headers = super().headers(replace(route, own_credential=True), incoming)
        for name in KEY_HEADERS:
            headers.popall(name, None)
        # The server puts the provider's key in the header that carried the token.
        carrier = next(iter(route.keys), BEARER)
        headers.update({carrier: f"Bearer {self._server.token}" if carrier == BEARER else self._server.token})
        headers.update(self._server.headers)
        return headers

    async def send(
        self, method: str, route: Route, headers: CIMultiDict[str], body: bytes, call: ModelCall | None = None
    ) -> aiohttp.ClientResponse:
        if self._is_served(route):
            server = self._at_server[route.upstream.provider.name]
            below = _whole_path(route).removeprefix(route.upstream.base_path)
            route = replace(route, upstream=server, base_url=server.base_url, path=below, proxy=None)
        return await super().send(method, route, headers, body, call)

    def _is_served(self, route: Route) -> bool:
        return route.upstream is self._served.get(route.upstream.provider.name)


def _whole_path(route: Route) -> str:
    return route.base_url.removeprefix(route.upstream.root_url) + route.path
