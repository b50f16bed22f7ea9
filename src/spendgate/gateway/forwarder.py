"""The gateway's side towards the providers: pooled connections, the real keys, and no redirects."""

import asyncio
import re
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy, istr
from yarl import URL

from spendgate.budgets.value import replace
from spendgate.errors import CredentialError
from spendgate.gate.outages import NO_ANSWER
from spendgate.gateway.large_bodies import LARGE_BYTES, in_parts
from spendgate.gateway.routes import Route
from spendgate.metering.interface import ModelCall
from spendgate.providers.egress import Egress
from spendgate.providers.provider import Upstream

MAX_HEADER_BYTES = 65_536
CONNECT_S = 30.0
SILENCE_S = 900.0  # Past the ten minutes that most providers allow an unstreamed call.
UNSTREAMED_CLAUDE_S = 3660.0  # Past its sixty.
# A call sent just as the server closes an idle connection would be charged in full. Most servers wait 5 s or more.
IDLE_S = 4.0
NEVER_CONNECTED = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
    CredentialError,
)
BROKEN = (aiohttp.ClientError, TimeoutError, OSError)

_ERROR = re.compile(rb'"error"(?!: ?null)')
_PER_HOP = tuple(map(istr, (
    "connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te", "trailer",
    "transfer-encoding", "upgrade", "content-length", "content-encoding",
)))  # fmt: skip
_NEVER_FORWARDED = _PER_HOP + tuple(
    map(istr, ("host", "expect", "x-http-method-override", "x-http-method", "x-spendgate-tags", "x-spendgate-run"))
)
_NOT_FORWARDED = (*_NEVER_FORWARDED, istr("accept-encoding"))
_REMEMBERED_HOSTS = 256
_PROBE_AFTER_S = 60
_TCP_KEEPIDLE = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE  # type: ignore[attr-defined, unused-ignore]


class Forwarder:
    def __init__(self, egress: Egress) -> None:
        self._egress = egress
        self._proxy_for = lru_cache(_REMEMBERED_HOSTS)(egress.proxy_for)
        self._sessions: dict[tuple[str, str | None], aiohttp.ClientSession] = {}  # By scheme and proxy.
        self._usual = aiohttp.ClientTimeout(sock_connect=CONNECT_S, sock_read=SILENCE_S)
        self._patient = aiohttp.ClientTimeout(sock_connect=CONNECT_S, sock_read=UNSTREAMED_CLAUDE_S)

    def headers(self, route: Route, incoming: CIMultiDictProxy[str]) -> CIMultiDict[str]:
        """The client's headers, with the held key in place of our token. Only a run lets other credentials through."""
        if route.own_credential:
            is_signed = "accept-encoding" in incoming.get("authorization", "")  # AWS's signature may cover it.
            return _without(incoming, _NEVER_FORWARDED if is_signed else _NOT_FORWARDED)
        headers = _without(incoming, _NOT_FORWARDED + route.token_headers)
        headers.update(route.held_headers)
        return headers

    async def uneditable(self, route: Route, incoming: CIMultiDictProxy[str]) -> str:
        """Why the request must go exactly as it came. Empty if it may be edited."""
        signer = route.upstream.signer
        return await signer.uneditable(_url(route), incoming) if signer and route.own_credential else ""

    async def send(
        self, method: str, route: Route, headers: CIMultiDict[str], body: bytes, call: ModelCall | None = None
    ) -> aiohttp.ClientResponse:
        upstream = route.upstream
        url = _url(route)
        if upstream.signer:
            headers = headers.copy()
            url = await upstream.signer.sign(method, url, headers, body, for_token=not route.own_credential)
        pool = upstream.origin.scheme, route.proxy or self._proxy_for(upstream.origin)
        if pool not in self._sessions:
            self._sessions[pool] = self._new_session(*pool)
        is_slow = call and not call.streamed and (route.api == "anthropic" or "claude" in call.model)
        data: bytes | AsyncIterator[memoryview] = body
        if len(body) > LARGE_BYTES:
            headers, data = headers.copy(), in_parts(body)
            headers["Content-Length"] = str(len(body))
        return await self._sessions[pool].request(
            method,
            URL(url, encoded=True),
            headers=headers,
            data=data or None,
            allow_redirects=False,
            timeout=self._patient if is_slow else self._usual,
        )

    async def free_request(
        self, route: Route, headers: CIMultiDict[str], path: str, body: bytes, patience_s: float
    ) -> tuple[int, bytes]:
        with suppress(*BROKEN, CredentialError):
            async with asyncio.timeout(patience_s):
                sending = self.send("POST" if body else "GET", replace(route, path=path, query=""), headers, body)
                async with await sending as reply:
                    return reply.status, await reply.read()
        return NO_ANSWER

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()

    def _new_session(self, scheme: str, proxy: str | None) -> aiohttp.ClientSession:
        options: dict[str, Any] = {"limit": 0, "keepalive_timeout": IDLE_S, "socket_factory": _socket}
        if "https" in (scheme, (proxy or "").partition(":")[0]):
            options["ssl"] = self._egress.ssl_context
        if proxy and proxy.startswith("socks"):
            from spendgate.gateway.socks import socks_connector

            connector, proxy = socks_connector(proxy, options), None
        else:
            connector = aiohttp.TCPConnector(**options)
        return aiohttp.ClientSession(
            connector=connector, proxy=proxy, cookie_jar=aiohttp.DummyCookieJar(), max_field_size=MAX_HEADER_BYTES
        )


def _url(route: Route) -> str:
    return f"{route.base_url}{route.path}{'?' if route.query else ''}{route.query}"


def unreachable(upstream: Upstream, error: Exception) -> str:
    """What to tell the client, and the user, of one of `NEVER_CONNECTED`."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", None) or "not trusted"
        cause = f"its certificate was rejected: {reason}; name your CA's file in SSL_CERT_FILE"
    elif isinstance(error, CredentialError):
        cause = error.message
    elif isinstance(error, aiohttp.ClientHttpProxyError):
        cause = f"your proxy answered {error.status}"
    elif isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.InvalidURL):
        cause = "your proxy cannot be reached; check HTTPS_PROXY and ALL_PROXY"
    else:
        cause = getattr(error, "strerror", None) or type(error).__name__
    return f"cannot reach the {upstream.name} upstream ({cause}); it cost nothing"


def reply_headers(reply: aiohttp.ClientResponse, upstream: Upstream) -> CIMultiDict[str]:
    headers = _without(reply.headers, _PER_HOP)
    for key in _secrets(upstream):
        if key in "".join(headers.values()):
            headers = CIMultiDict([header for header in headers.items() if key not in header[1]])
    return headers


def _secrets(upstream: Upstream) -> list[str]:
    return upstream.secrets + upstream.signer.secrets if upstream.signer else upstream.secrets


def _without(headers: CIMultiDictProxy[str], names: tuple[str, ...]) -> CIMultiDict[str]:
    kept = headers.copy()
    for name in filter(kept.__contains__, names):
        del kept[name]
    return kept


def errors_without_keys(body: bytes, upstream: Upstream) -> bytes:
    """An error can also follow a 200. What a model writes is left alone, as a placeholder key may be a real word."""
    return without_keys(body, upstream) if _ERROR.search(body) else body


def without_keys(body: bytes, upstream: Upstream) -> bytes:
    """Some upstreams quote the key in their errors."""
    for key in _secrets(upstream):
        body = body.replace(key.encode(), b"[key withheld]")
    return body


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """With keep-alive probes, so that no router forgets a connection that waits in silence for a long reply."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, _TCP_KEEPIDLE, _PROBE_AFTER_S)
    return connection
