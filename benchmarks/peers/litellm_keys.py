"""Loaded by the LiteLLM proxy in place of its table of virtual keys, whose database engine is a separate download.

Only the look-up is ours: a key spells out its own budget. Reserving, refusing and settling stay LiteLLM's.
"""

import litellm
from litellm.proxy._types import UserAPIKeyAuth
from litellm.proxy.hooks.proxy_track_cost_callback import ProxyDBLogger

# The proxy would add its spend tracker to both lists itself if it had a database.
_callbacks = litellm.logging_callback_manager
for _add in _callbacks.add_litellm_callback, _callbacks.add_litellm_async_success_callback:
    _add(ProxyDBLogger())


async def look_up(request: object, api_key: str) -> UserAPIKeyAuth:
    _, _, cap_usd = api_key.partition("-capped-at-")
    return UserAPIKeyAuth(api_key=api_key, spend=0, max_budget=float(cap_usd))
