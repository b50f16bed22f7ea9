"""Whose token is this?"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from spendgate.budgets.store.store import Store
from spendgate.budgets.store.tokens import Token, digest_of, live_tokens


class TokenLookup:
    """`store` is a connection of its own, so that a look-up never waits behind a commit."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "spendgate-tokens")

    async def live(self, viewing_key: str) -> Token | None:
        """The token with this viewing key, if it is good right now. Raises `StoreError` if there is no telling."""
        digest = digest_of(viewing_key)
        found = await asyncio.get_running_loop().run_in_executor(self._thread, live_tokens, self._store, [digest])
        return found.get(digest)
