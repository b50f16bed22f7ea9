"""Charging a named budget once, where a call passes through several of spendgate's gateways.

The gateway nearest the provider always charges. One further in asks its upstream which budgets it holds, and leaves
those out if both use the same store. Only that answer can make it leave one out, never anything that a client sends.

If a host that is known to be a gateway is down or busy, the call is not sent. To any other it is sent, and charged.
"""

import os
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from cachetools import LRUCache

from spendgate.gate.budget import Budget
from spendgate.gate.gate import GATE
from spendgate.gate.named import named_budget
from spendgate.gate.outages import FreeRequest, UpstreamDown
from spendgate.providers.provider import KEY_HEADERS

if TYPE_CHECKING:
    from spendgate.budgets.store.store import Store

PATH = "/spendgate/budgets"
_PATIENCE_S = 10.0
_REMEMBERED_S = 60.0
_TOKEN = re.compile(r"sg-[0-9a-f]{48}")  # A run's, or one from `token create`.
_IS_INSIDE_A_RUN = "SPENDGATE_RUN" in os.environ  # Then a call with any key may be intercepted.
# From a gateway that cannot answer just now, or from a proxy in front of it. 0 is no answer at all.
_FAILURES = frozenset({0, 408, 429, 502, 503, 504, *range(520, 531)})

InThread = Callable[[Callable[[], list[Budget]]], Awaitable[list[Budget]]]


class _KeptAnswer(NamedTuple):
    held: list[Budget]
    good_until: float


_known: "WeakKeyDictionary[object, LRUCache[tuple[object, ...], _KeptAnswer]]" = WeakKeyDictionary()


class HeldBudgets(msgspec.Struct, frozen=True):
    """Named budgets that a gateway charges every call to. Its lease in a store shows that it is the same store."""

    lease: str
    names: tuple[str, ...]


def own_holds(budget: Budget) -> list[HeldBudgets]:
    """This gateway's part of the answer. Blocks on the store."""
    direct = (parent for each in budget.chain if not each.is_named for parent in each.parents if parent.is_named)
    names, store = tuple(each.name for each in direct), budget.store_of_holds()
    if not names or not store:
        return []
    with store.transaction() as transaction:
        transaction.renew_lease()
    return [HeldBudgets(store.owner, names)]


def has_token(base_url: str, headers: Mapping[str, str]) -> bool:
    """Whether a request carries a token of spendgate's, which only a gateway takes."""
    for name in KEY_HEADERS:
        if name in headers and "sg-" in headers[name] and _TOKEN.search(headers[name]):
            return True
    return "sg-" in base_url and bool(_TOKEN.search(base_url))


def may_be_spendgate(base_url: str, headers: Mapping[str, str]) -> bool:
    return _IS_INSIDE_A_RUN or has_token(base_url, headers)


async def ask(request: FreeRequest, is_spendgate: bool) -> list[HeldBudgets]:
    return await _answer(request, is_spendgate) or []


async def _answer(request: FreeRequest, is_spendgate: bool) -> list[HeldBudgets] | None:
    """None if the question failed. Raises `UpstreamDown` instead where the upstream is known to be spendgate."""
    status, body = await request(PATH, b"", _PATIENCE_S)
    if status in _FAILURES and is_spendgate:
        raise UpstreamDown(
            "the spendgate gateway upstream did not say which budgets it charges "
            f"({f'status {status}' if status else 'no answer'}), so one could be charged twice; "
            "check that gateway and its store, and try again"
        )
    if status == 200:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(body, type=list[HeldBudgets])[:16]
    return None if status in _FAILURES or status == 500 else []


async def held_upstream(
    store: "Store", client: object, base_url: str, headers: Mapping[str, str], request: FreeRequest, in_thread: InThread
) -> list[Budget]:
    """The named budgets that the upstream charges for a call with these headers.

    Its answer is kept for this HTTP `client` alone, as another may reach the same address by another way. It is known
    to be spendgate by a token, or by the budgets in its last answer.
    """
    key = (store, base_url, *map(headers.get, KEY_HEADERS))
    with GATE.lock:
        if (known := _known.get(client)) is None:
            known = _known[client] = LRUCache(256)
        kept = known.get(key)
    if kept and time.monotonic() < kept.good_until:
        return kept.held
    answer = await _answer(request, has_token(base_url, headers) or bool(kept and kept.held))
    if answer is None:  # To remember a failure would charge the next calls twice.
        return []
    held = await in_thread(lambda: _in_store(store, answer)) if answer else []
    with GATE.lock:
        known[key] = _KeptAnswer(held, time.monotonic() + _REMEMBERED_S)
    return held


def _in_store(store: "Store", answer: list[HeldBudgets]) -> list[Budget]:
    now, leases = store.read("SELECT id, lease_end FROM owners")
    others = {owner for owner, lease_end in leases if lease_end > now and owner != store.owner}
    return [named_budget(store, name) for held in answer if held.lease in others for name in held.names]
