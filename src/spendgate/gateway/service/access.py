"""Whose token is this? The store is asked for every request, so a revocation needs no time to spread."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from spendgate.budgets.store.store import Store
from spendgate.budgets.store.tokens import digest_of, live_budgets

_RUSH = 3  # Requests that came together.
_ENOUGH = 32
_LONGEST_WAIT_S = 0.01


class Access:
    """`store` is a connection of its own, so that a look-up never waits behind a commit."""

    def __init__(self, store: Store, in_flight: Callable[[], int]) -> None:
        self._store = store
        self._in_flight = in_flight
        self._asked_at = 0.0
        self._last_count = 0
        self._asking: list[tuple[str, asyncio.Future[str | None]]] = []
        self._courier: asyncio.Task[None] | None = None

    async def budget(self, viewing_key: str) -> str | None:
        """The budget of the live token that has this viewing key. Raises `StoreError` if there is no telling."""
        answer: asyncio.Future[str | None] = asyncio.Future()
        self._asking.append((digest_of(viewing_key), answer))
        self._courier = self._courier or asyncio.create_task(self._ask())
        return await answer

    async def _ask(self) -> None:
        """Requests that come together share a query. None gets an answer that was read before it asked."""
        while self._asking:
            await self._gather()
            asking, self._asking = self._asking, []
            look_up = partial(live_budgets, self._store, list({digest for digest, _ in asking}))
            try:
                found = await asyncio.to_thread(look_up) if self._store.database.remote else look_up()
            except Exception as error:
                for _, answer in asking:
                    if not answer.done():
                        answer.set_exception(error)
            else:
                for digest, answer in asking:
                    if not answer.done():
                        answer.set_result(found.get(digest))
        self._courier = None

    async def _gather(self) -> None:
        """In a rush, let more arrive first: calls that share a query go on to share a commit, the dearest step."""
        if self._last_count >= _RUSH and time.monotonic() < self._asked_at + 3 * _LONGEST_WAIT_S:
            give_up = time.monotonic() + _LONGEST_WAIT_S
            await asyncio.sleep(0.001)
            # While more calls are in flight than are here, the gateway has other work to do meanwhile.
            while len(self._asking) < min(self._in_flight(), _ENOUGH) and time.monotonic() < give_up:
                await asyncio.sleep(0.001)
        self._asked_at, self._last_count = time.monotonic(), len(self._asking)
