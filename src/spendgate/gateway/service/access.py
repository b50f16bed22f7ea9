"""Whose token is this? The store is asked for every request, so a revocation needs no time to spread."""

import asyncio

from spendgate.budgets.store.store import Store
from spendgate.budgets.store.tokens import digest_of, live_budgets
from spendgate.errors import StoreError


class Access:
    """`store` is a connection of its own, so that a look-up never waits behind a commit."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._asking: list[tuple[str, asyncio.Future[str | None]]] = []
        self._courier: asyncio.Task[None] | None = None

    async def budget(self, viewing_key: str) -> str | None:
        """The budget of the live token that has this viewing key. Raises `StoreError` if there is no telling."""
        digest = digest_of(viewing_key)
        if not self._store.database.remote:
            return live_budgets(self._store, [digest]).get(digest)
        answer = asyncio.get_running_loop().create_future()
        self._asking.append((digest, answer))
        self._courier = self._courier or asyncio.create_task(self._ask())
        budget: str | None = await answer
        return budget

    async def _ask(self) -> None:
        """All who came during one round trip share the next. None gets an answer that was read before it asked."""
        while self._asking:
            asking, self._asking = self._asking, []
            try:
                found = await asyncio.to_thread(live_budgets, self._store, list({digest for digest, _ in asking}))
            except StoreError as error:
                for _, answer in asking:
                    if not answer.done():
                        answer.set_exception(StoreError(error.message))
            else:
                for digest, answer in asking:
                    if not answer.done():
                        answer.set_result(found.get(digest))
        self._courier = None
