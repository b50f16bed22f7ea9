"""How a child is started so that its calls come to the gateway, and it holds no provider's key."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from spendgate.gateway.routes import base_url
from spendgate.gateway.upstreams import Upstream


class Launch(NamedTuple):
    argv: list[str]
    environ: dict[str, str]
    notes: list[str]  # For the user, before the child starts.


@contextmanager
def launch(
    command: Sequence[str], environ: Mapping[str, str], upstreams: Mapping[str, Upstream], url: str, token: str
) -> Iterator[Launch]:
    """Whatever it sets up lasts until the block ends, after the child has."""
    child = dict(environ)
    child.pop("SPENDGATE_STORE", None)
    for upstream in upstreams.values():
        address = base_url(url, upstream, None if upstream.keys else token)
        child |= dict.fromkeys(upstream.provider.url_variables, address)
        child |= dict.fromkeys(upstream.keys, token)
        for key in upstream.keys.values():
            if len(key) >= 8:  # Copies under other names.
                child = {name: value.replace(key, token) for name, value in child.items()}
    bypass = ",".join(filter(None, (environ.get("no_proxy") or environ.get("NO_PROXY"), "127.0.0.1")))
    child["NO_PROXY"] = child["no_proxy"] = "*" if bypass.startswith("*,") else bypass
    yield Launch(list(command), child, [])
