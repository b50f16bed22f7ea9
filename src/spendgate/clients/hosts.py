"""What is known of the host that a client calls, from the built-in table and the user's configuration."""

import os
from collections.abc import Callable
from functools import cache, lru_cache

import httpx2

from spendgate.errors import Unmeterable
from spendgate.metering.interface import Request
from spendgate.providers.clouds.sigv4 import is_signed
from spendgate.providers.config import config_path, read_config
from spendgate.providers.discovery import Discovered
from spendgate.providers.provider import Upstream
from spendgate.providers.upstreams import Upstreams

_SIGNED = "the SDK has signed it. Use a Bedrock API key, or cap the program with `spendgate run`, which signs it again"


def upstream_of(provider: str, base_url: str) -> Upstream:
    """The upstream of a client with this base URL. The configuration is read once for the process."""
    return _finder(config_path(os.environ))(base_url, provider)


def check_configuration() -> None:
    """Raises for a bad configuration, so that it is reported ahead of any call."""
    _finder(config_path(os.environ))


@cache
def _finder(_config_path: str) -> Callable[[str, str], Upstream]:
    upstreams = Upstreams({}, read_config(os.environ), Discovered(), uses_logins=False)  # A client has its own key.
    return lru_cache(256)(upstreams.for_client)


def to_meter(upstream: Upstream, request: httpx2.Request, *, can_sign: bool = False) -> Request | None:
    """The request as metering takes it, or None if its host serves that path for nothing."""
    path, _, query = request.url.raw_path.decode().partition("?")
    if upstream.is_free(request.method, path):
        return None
    if advice := upstream.operator.unmeterable:
        raise Unmeterable(f"spendgate cannot meter {upstream.origin.host}, so the call was not sent. {advice}")
    api, base_path, below, quirks = upstream.endpoint(path)
    body = request.content if isinstance(request.stream, httpx2.ByteStream) else b""
    uneditable = _SIGNED if is_signed(request.headers) and not can_sign else ""
    return Request(
        api, upstream.root_url + base_path, request.method, below, query, request.headers, body, quirks, uneditable
    )
