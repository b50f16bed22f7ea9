"""The gateway for many holders of tokens, who share the providers' keys and must not see each other."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aiohttp import web
from cachetools import TTLCache

from spendgate.budgets.store.connections import between_transactions, database_at, open_store
from spendgate.budgets.store.store import Store
from spendgate.budgets.store.tokens import Token, viewing_key
from spendgate.budgets.value import replace
from spendgate.errors import SpendgateError, StoreError
from spendgate.gate.budget import Budget
from spendgate.gate.events import Held, Refused, Settled
from spendgate.gate.exchange import Exchange, open_exchange
from spendgate.gate.named import named_budget
from spendgate.gate.refusals import UnknownToken
from spendgate.gateway.downstream import Downstream
from spendgate.gateway.loop import warm_up
from spendgate.gateway.routes import Route, find_route
from spendgate.gateway.server import Gateway
from spendgate.gateway.service.access import TokenLookup
from spendgate.gateway.service.attribution import attribute
from spendgate.gateway.service.call_log import CallLog, log_line
from spendgate.gateway.service.cloud_accounts import CLOUD_VARIABLES
from spendgate.gateway.service.decoder import Decoder
from spendgate.gateway.service.large_calls import LargeExchange, SharedExchange, is_large
from spendgate.gateway.service.metrics import Metrics
from spendgate.gateway.service.notices import OperatorNotices
from spendgate.gateway.service.pages import Pages
from spendgate.gateway.service.provider_keys import KeyHealth
from spendgate.gateway.service.recent_refusals import RecentRefusals
from spendgate.gateway.service.setup import saved_table, served_names
from spendgate.gateway.service.uploads import BodyRoom, Upload
from spendgate.metering.interface import Request
from spendgate.metering.meter import Meter
from spendgate.providers import served
from spendgate.providers.served import Offer, PriceFlags, ServedProvider
from spendgate.providers.upstreams import Upstreams

Tell = Callable[[str], None]

# With one key for all, whatever a provider stores for one token could be read or deleted with any other.
_NOT_STORED = (("POST", "/responses/compact"), ("POST", "/responses/input_tokens"))
# These would let a client bring a login of its own, or choose which of the key's accounts is billed.
_ACCOUNT_HEADERS = ("cookie", "openai-organization", "openai-project", "x-goog-user-project")
_ACCOUNT_FIELDS = ("access_token=", "oauth_token=")
_STORE_DOWN = "spendgate cannot use its store just now, so it lets nothing through"
_LAST_FLUSH_S = 5.0
_STOPPING = "the gateway is shutting down; try again"
_STDOUT = 1
_CUT_OFF = 499  # The status that is logged for a request that shutdown cut off.
_TOKEN_REMEMBERED_S = 5.0
_REMEMBERED_TOKENS = 10_000


def _suspend() -> None:
    with between_transactions():
        signal.raise_signal(signal.SIGSTOP)


class Service(Gateway):
    def __init__(
        self,
        store_url: str,
        upstreams: Upstreams,
        reread: Callable[[], Upstreams],
        meter: Meter,
        flags: PriceFlags,
        room: BodyRoom,
        tell: Tell,
    ) -> None:
        self._store = open_store(store_url)
        lookups, archive = (Store(database_at(store_url)) for _ in range(2))
        lookups.read("SELECT 1")  # A store that cannot be used is reported before any client comes.
        super().__init__(upstreams, meter, self._budget_of)
        self._notices = OperatorNotices(self._store, tell)
        self._room, self._decoder = room, Decoder()
        self._reread = reread
        self._flags = flags
        self._reloads: set[asyncio.Task[None]] = set()
        self._reloading = asyncio.Lock()
        self._log = CallLog(_STDOUT)
        self._keys = KeyHealth(self._notices.key_rejected)
        self._refusals = RecentRefusals()
        self._metrics = Metrics(self._log, self._keys, room)
        self._access = TokenLookup(lookups)
        # By token. The gate checks it again in the transaction that admits each call.
        self._lately_live: TTLCache[str, Budget] = TTLCache(_REMEMBERED_TOKENS, _TOKEN_REMEMBERED_S)
        self._pages = Pages(self._store, archive, self._access, self._metrics, self._keys, self._refusals, self._offer)
        self._notices.configure(upstreams)

    async def run(self, listener: socket.socket, grace_s: float, greeting: str) -> None:
        """Until SIGTERM or SIGINT. Calls in flight then get the grace to settle, unless a second signal comes."""
        loop, ending = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, lambda: self._cut_short() if ending.is_set() else ending.set())
        loop.add_signal_handler(signal.SIGTSTP, _suspend)
        loop.add_signal_handler(signal.SIGHUP, self._start_reload)
        warm_up(self._meter)
        await self.start(listener)
        self._notices.tell(greeting)
        self._tell_of_stale_prices()
        await ending.wait()
        if holds := len(self._metrics.in_flight):
            self._notices.tell(
                f"stopping; calls in flight ({holds}) have {grace_s:g} s to settle, or are charged in full"
            )
        await self.stop(grace_s)
        try:
            await self._last_flush()
        finally:
            self._log.close()

    def _start_reload(self) -> None:
        self._reloads.add(task := asyncio.create_task(self._reload()))
        task.add_done_callback(self._reloads.discard)

    async def _reload(self) -> None:
        """Calls in flight keep the key and the prices that they began with."""

        def read() -> tuple[Upstreams, Meter]:
            meter = self._meter.with_prices({})  # It looks up each rate again.
            meter.prices.preload()
            return self._reread(), meter

        async with self._reloading:
            try:
                upstreams, meter = await asyncio.to_thread(read)
            except SpendgateError as error:
                self._metrics.reload_failed.set(1)
                self._notices.tell(f"not reloaded, so the old configuration stays: {error.message}")
                return
            for name, old in self._upstreams.items():
                if name not in upstreams or upstreams[name].keys != old.keys:
                    self._keys.forget(old.name)
            self._upstreams, self._meter = upstreams, meter
            find_route.cache_clear()  # It has the old keys.
            self._notices.configure(upstreams)
            self._metrics.reload_failed.set(0)
            self._notices.tell(f"reloaded; serving {', '.join(served_names(upstreams))}")
            self._tell_of_stale_prices()

    def _tell_of_stale_prices(self) -> None:
        if note := self._meter.prices.stale_note():
            self._notices.tell(note)

    def _offer(self, token: Token) -> Offer:
        providers = [ServedProvider.of(self._upstreams[name]) for name in served_names(self._upstreams)]
        return Offer(token.budget, token.tags, providers, self._flags, *saved_table())

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if self._stopping:
            response = web.json_response({"error": {"message": _STOPPING}}, status=503)
            response = self._pages.unavailable(request, _STOPPING) if request.path in self._pages else response
            response.force_close()
            return response
        if request.path in self._pages:
            try:
                return await self._pages.handle(request)
            except StoreError as error:
                return self._pages.unavailable(request, self._for_client(error).message)
        if any(map(request.headers.__contains__, _ACCOUNT_HEADERS)):
            kept = [(name, value) for name, value in request.headers.items() if name.lower() not in _ACCOUNT_HEADERS]
            try:
                request = request.clone(headers=kept)
            except UnicodeError:
                return web.json_response({"error": {"message": "a header is not UTF-8; leave it out"}}, status=400)
        client, at, status = Downstream(request, self._route(request, request.raw_path)), time.time(), _CUT_OFF
        try:
            answer = await self._answer(client)
            status = answer.status
            return answer
        finally:
            seconds = time.monotonic() - client.arrived
            self._metrics.answered(status, seconds)
            self._log.add(log_line(client, at, status, seconds))

    async def _budget_of(self, route: Route) -> Budget | None:
        # A token in the path would end up in logs, and is how `run` lets an agent's own login through.
        for secret in () if route.run_token else route.keys.values():
            if budget := self._lately_live.get(secret) or await self._look_up(secret):
                return budget
        return None

    async def _look_up(self, secret: str) -> Budget | None:
        token = await self._access.live(viewing_key(secret))
        if token is None or token.read_only:
            return None
        self._lately_live[secret] = budget = self._budget_for(token)
        return budget

    def _budget_for(self, token: Token) -> Budget:
        """What a token spends under. It has no limits of its own."""
        budget = Budget(token.budget, parents=[named := named_budget(self._store, token.budget)])
        budget.token, budget.tags = token, token.tags
        budget.listen(partial(self._hear, named), Held | Settled | Refused)
        return budget

    async def _check_token(self, route: Route) -> None:
        for secret in route.keys.values():
            if await self._access.live(viewing_key(secret)):
                return
        raise UnknownToken

    def _hear(self, named: Budget, event: Held | Settled | Refused) -> None:
        self._metrics.hear(event)
        self._refusals.hear(named, event)
        if (alerter := self._notices.alerter) and not isinstance(event, Held):
            alerter.hear(named, event)
        if isinstance(event, Settled) and event.entry.breach:
            self._notices.tell("a provider billed a call above its hold; it is booked in full and marked as a breach")

    async def _serve(self, client: Downstream, budget: Budget) -> web.StreamResponse:
        route, headers, token = client.route, client.request.headers, budget.token
        assert token
        if served.TAGS_HEADER in headers or served.RUN_HEADER in headers:
            attribute(budget := self._budget_for(token), headers)
        if not route.upstream.is_set_up:
            provider = route.upstream.provider
            remedy = next((f"its operator can set {name}" for name in provider.key_variables), "use another provider")
            if provider.name in CLOUD_VARIABLES:
                remedy = f"its operator can pass --cloud {provider.name}"
            return await client.fail(403, f"this gateway has no {provider.name} key; {remedy}")
        if route.is_free:  # These are about the account, which is the operator's.
            client.route = route = replace(route, is_free=False)
        if route.path.startswith("/responses/") and (client.request.method, route.path) not in _NOT_STORED:
            return await client.fail(403, "a token cannot read or change stored responses, as all tokens share one key")
        if "_token=" in route.query:
            fields = [field for field in route.query.split("&") if not field.startswith(_ACCOUNT_FIELDS)]
            client.route = replace(route, query="&".join(fields))
        upload = Upload(self._room, token.digest, client.request)
        client.next_chunk = upload.next_chunk
        try:
            answer = await super()._serve(client, budget)
        except UnknownToken:  # It has just been revoked.
            for secret in route.keys.values():
                self._lately_live.pop(secret, None)
            raise
        finally:
            upload.close()
        name = route.upstream.name
        if (entry := client.entry) and entry.model_calls:  # A key may lack the right to list models, and still work.
            self._keys.answered(name, answer)
        if type(client.refusal) is SpendgateError:  # It could not reach the provider.
            self._notices.tell_seldom(name, client.refusal.message)
        if answer.status == 401:  # The provider's own words would blame the token, and may quote part of the key.
            return await client.fail(401, f"{name} rejects this gateway's key, not your token; tell its operator")
        return answer

    async def _open(self, budget: Budget, request: Request) -> Exchange | None:
        if is_large(request):
            return await LargeExchange.open(budget, self._meter, request, self._decoder)
        return open_exchange(budget, self._meter, request, SharedExchange)

    def _for_client(self, error: SpendgateError) -> SpendgateError:
        """Where the store is, and what ails it, is for the operator alone."""
        if not isinstance(error, StoreError):
            return error
        self._notices.tell_seldom("the store", error.message)
        return StoreError(_STORE_DOWN)

    def _cut_short(self) -> None:
        for call in self._calls:
            call.cancel()

    async def _last_flush(self) -> None:
        give_up = time.monotonic() + _LAST_FLUSH_S
        while time.monotonic() < give_up:
            with suppress(StoreError):
                return await asyncio.to_thread(self._store.flush)
            await asyncio.sleep(0.25)
        raise StoreError(
            f"the last settlements did not reach {self._store.database.name}, so those calls stay charged in full"
        )
