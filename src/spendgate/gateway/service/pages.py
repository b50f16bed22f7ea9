"""What the service answers by itself: its health, its metrics, and a token's balance and live page."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from spendgate.budgets.store.history import read_history
from spendgate.budgets.store.store import Store
from spendgate.budgets.store.tokens import Token, digest_of, viewing_key
from spendgate.gate.refusals import UnknownToken
from spendgate.gateway.service import dashboard
from spendgate.gateway.service.access import TokenLookup
from spendgate.gateway.service.balance import tree_data
from spendgate.gateway.service.metrics import Metrics
from spendgate.gateway.service.provider_keys import KeyHealth
from spendgate.gateway.service.recent_refusals import RecentRefusals
from spendgate.gateway.service.tree import BudgetView, read_tree
from spendgate.providers import served
from spendgate.providers.provider import KEY_HEADERS
from spendgate.providers.served import Offer

MAX_SESSIONS = 20  # The budgets that one browser can watch.

_COOKIE = "spendgate_view_"  # Followed by a token's id.
_REST_FACTOR = 20  # A result is given again until this many times its cost has passed, so it cannot crowd out calls.
_CHEAP_S = 0.02  # One that cost less is not kept.
_LONGEST_FORM_BYTES = 1024
_FOR_BROWSERS = ("/", "/report", "/report/")

Handler = Callable[[web.BaseRequest], Awaitable[web.Response]]
_T = TypeVar("_T")


@dataclass
class _Result(Generic[_T]):
    value: "asyncio.Future[_T]"
    good_until: float = float("inf")


class _Reader(Generic[_T]):
    """Works out, on a thread of its own, something of what a token may see. Tokens that see the same share it."""

    def __init__(self, name: str, read: Callable[[Token], _T]) -> None:
        self._thread = ThreadPoolExecutor(1, f"spendgate-{name}")
        self._read = read
        self._results: dict[tuple[str, bool], _Result[_T]] = {}

    async def of(self, token: Token) -> _T:
        def read() -> _T:
            started_s = time.thread_time()
            try:
                return self._read(token)
            finally:
                cost_s = time.thread_time() - started_s
                result.good_until = time.monotonic() + _REST_FACTOR * cost_s if cost_s > _CHEAP_S else 0

        now, key = time.monotonic(), (token.budget, token.read_only)
        self._results = {each: kept for each, kept in self._results.items() if kept.good_until > now}
        if key not in self._results:
            loop = asyncio.get_running_loop()
            result = self._results[key] = _Result(loop.create_future())
            result.value = loop.run_in_executor(self._thread, read)
        return await asyncio.shield(self._results[key].value)


class Pages:
    """`store` admits the calls, so it knows of their settlements. `archive` is a connection for long reads."""

    def __init__(
        self,
        store: Store,
        archive: Store,
        access: TokenLookup,
        metrics: Metrics,
        keys: KeyHealth,
        refusals: RecentRefusals,
        offer: Callable[[Token], Offer],
    ) -> None:
        def tree(token: Token) -> list[BudgetView]:
            if views := read_tree(store, token.budget, with_descendants=token.read_only):
                return views
            raise UnknownToken  # Its budget has just been removed.

        def report(token: Token) -> dict[str, object]:
            return dashboard.dashboard(tree(token), read_history(archive, token.budget), refusals.under(token.budget))

        self._access = access
        self._metrics = metrics
        self._keys = keys
        self._offer = offer
        self._balances = _Reader("balance", lambda token: msgspec.json.encode(tree_data(tree(token), token.read_only)))
        self._figures = _Reader("metrics", lambda token: metrics.of_budgets(tree(token)))
        self._dashboards = _Reader("report", report)
        self._handlers: dict[str, Handler] = {
            "/": self._sign_in,
            "/health": self._health,
            "/healthz": self._health,
            "/metrics": self._scrape,
            "/balance": self._balance,
            "/report": self._report,
            "/report/": self._without_slash,
            served.PATH: self._providers,
        }

    def __contains__(self, path: str) -> bool:
        return path in self._handlers

    async def handle(self, request: web.BaseRequest) -> web.Response:
        try:
            if request.method in ("GET", "HEAD"):
                return _private(await self._handlers[request.path](request))
            if (request.method, request.path) == ("POST", "/report"):
                return _private(await self._change_session(request))
        except UnknownToken as error:
            if request.path in _FOR_BROWSERS:
                return _private(_form(401, error.message))
            challenge = {"www-authenticate": "Bearer"}
            return _private(web.json_response({"error": error.message}, status=401, headers=challenge))
        return _private(web.json_response({"error": "this page is read-only"}, status=405, headers={"allow": "GET"}))

    def unavailable(self, request: web.BaseRequest, problem: str) -> web.Response:
        if request.path not in _FOR_BROWSERS:
            return _private(web.json_response({"error": problem}, status=503))
        response = _html(503, "unavailable.html", problem=problem)
        response.headers["refresh"] = str(dashboard.REFRESH_S)
        return _private(response)

    async def _token(self, key: str) -> Token:
        if token := await self._access.live(key):
            return token
        raise UnknownToken

    async def _health(self, request: web.BaseRequest) -> web.Response:
        """A rejected key leaves it at 200: other providers still work, and only a call can show that it works again."""
        await self._access.live("")  # Nobody has this key, but only a store that answers can say so.
        if rejected := sorted(self._keys.rejected):
            return web.json_response({"status": "degraded", "rejected_keys": rejected})
        return web.json_response({"status": "ok"})

    async def _scrape(self, request: web.BaseRequest) -> web.Response:
        key = _offered_key(request)
        of_budgets = await self._figures.of(await self._token(key)) if key else b""
        return web.Response(body=self._metrics.text() + of_budgets, headers={"content-type": CONTENT_TYPE_LATEST})

    async def _balance(self, request: web.BaseRequest) -> web.Response:
        return web.json_response(body=await self._balances.of(await self._token(_offered_key(request))))

    async def _providers(self, request: web.BaseRequest) -> web.Response:
        token = await self._token(_offered_key(request))
        if token.read_only:
            return web.json_response({"error": "this token is read-only"}, status=403)
        return web.json_response(body=msgspec.json.encode(await asyncio.to_thread(self._offer, token)))

    async def _sign_in(self, request: web.BaseRequest) -> web.Response:
        return _form(200)

    async def _without_slash(self, request: web.BaseRequest) -> web.Response:
        view = request.query.get("view", "")
        return _redirect(f"../report?view={view}" if view.isascii() and view.isalnum() else "../report")

    async def _change_session(self, request: web.BaseRequest) -> web.Response:
        """The token comes in a form, so it is in no address. The browser keeps only a key that cannot spend."""
        is_form = request.content_type == "application/x-www-form-urlencoded" and request.charset is None
        if not is_form or not 0 < (request.content_length or 0) <= _LONGEST_FORM_BYTES:
            return _form(400)
        try:
            form = await request.post()
        except (UnicodeError, ConnectionError, web.RequestPayloadError):
            return _form(400)
        attributes = "HttpOnly; SameSite=Strict" + "; Secure" * (request.headers.get("x-forwarded-proto") == "https")
        if (leaving := str(form.get("sign_out", ""))).isascii() and leaving.isalnum():
            return _redirect("./", f"{_COOKIE}{leaving}=; Max-Age=0; {attributes}")
        token = await self._token(key := viewing_key(str(form.get("token", "")).strip()))
        return _redirect(f"report?view={token.id}", f"{_COOKIE}{token.id}={key}; {attributes}")

    async def _report(self, request: web.BaseRequest) -> web.Response:
        """Each tab names its own session in its address, by the token's id, which is no secret."""
        keys = [key for name, key in request.cookies.items() if name.startswith(_COOKIE)][-MAX_SESSIONS:]
        sessions = {token.id: token for key in keys if (token := await self._access.live(key))}
        view = request.query.get("view", "")
        if offered := _offered_key(request):
            token = await self._token(offered)
        elif view in sessions:
            token = sessions[view]
        elif sessions and not view:
            return _redirect(f"report?view={[*sessions][-1]}")
        else:
            has_ended = any(digest_of(key).startswith(view) for key in keys)
            return _form(401, UnknownToken().message if has_ended else "")
        others = sorted((each for each in sessions.values() if each.id != token.id), key=lambda each: each.budget)
        values = await self._dashboards.of(token)
        session = {"session": token.id if token.id in sessions else "", "other_tokens": others}
        return await asyncio.to_thread(_html, 200, "dashboard.html", refresh_s=dashboard.REFRESH_S, **values, **session)


def _offered_key(request: web.BaseRequest) -> str:
    """The viewing key of the token in the request's headers; empty if there is none."""
    value = next(filter(None, map(request.headers.get, KEY_HEADERS)), "")
    return value and viewing_key(value.rpartition(" ")[2])


def _private(response: web.Response) -> web.Response:
    response.headers.update({
        served.MARK_HEADER: "serve",
        "cache-control": "no-store",
        "referrer-policy": "no-referrer",
        "x-content-type-options": "nosniff",
        "content-security-policy": f"default-src 'none'; script-src {dashboard.script_hash()}; connect-src 'self'; "
        "style-src 'unsafe-inline'; img-src data:; form-action 'self'; frame-ancestors 'none'",
    })  # fmt: skip
    return response


def _redirect(location: str, cookie: str = "") -> web.Response:
    """Addresses are relative, so that a proxy may put the gateway under a path."""
    return web.Response(status=303, headers={"location": location} | ({"set-cookie": cookie} if cookie else {}))


def _html(status: int, template: str, **values: object) -> web.Response:
    return web.Response(status=status, text=dashboard.render(template, **values), content_type="text/html")


def _form(status: int, problem: str = "") -> web.Response:
    return _html(status, "sign_in.html", problem=problem)
