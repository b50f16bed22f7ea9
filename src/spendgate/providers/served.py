"""What `serve` tells a run about its providers and prices, so that the run meters each call as the server will."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import NamedTuple

import msgspec

from spendgate.budgets.value import Value
from spendgate.metering.interface import Api
from spendgate.metering.quirks import Quirks
from spendgate.providers.builtin import BY_NAME
from spendgate.providers.config import new_provider
from spendgate.providers.provider import AS_SENT, Provider, Upstream

PATH = "/spendgate/providers"
MARK_HEADER = "x-spendgate"  # Tells the errors of `serve` from those of another server.
TAGS_HEADER = "x-spendgate-tags"  # KEY=VALUE pairs, encoded as a URL's query.
RUN_HEADER = "x-spendgate-run"

_NO_KEY = "held-by-the-spendgate-server"


class ServedProvider(Value, frozen=True):
    name: str
    api: Api
    url: str
    operator: str
    key_variable: str  # Its name, never its value. Empty if the provider has none.
    quirks: Quirks

    @classmethod
    def of(cls, upstream: Upstream) -> "ServedProvider":
        """An address's path may be a secret, so it is left out where no program has to name that address."""
        provider, url = upstream.provider, upstream.base_url
        if provider.url_variables and not provider.client_picks_host:
            url = "/".join([upstream.root_url, *upstream.operator.default_url.split("/")[3:]])
        variable = next(iter(upstream.keys or provider.key_variables), "")
        return cls(provider.name, provider.api, url, upstream.name, variable, upstream.quirks)

    @property
    def provider(self) -> Provider:
        provider = BY_NAME.get(self.name) or new_provider(self.name, self.api, self.url)
        if self.key_variable and self.key_variable not in provider.key_variables:
            return provider._replace(key_variables={**provider.key_variables, self.key_variable: AS_SENT})
        return provider


class PriceFlags(Value, frozen=True):
    """As they were typed."""

    price: Sequence[str] = ()
    max_output: Sequence[str] = ()
    allow: Sequence[str] = ()
    service_tier: str = "default"


class Offer(Value, frozen=True):
    """The answer at `PATH`."""

    budget: str
    tags: Mapping[str, str]  # The token's.
    providers: list[ServedProvider]
    flags: PriceFlags
    table: msgspec.Raw  # The price table that the server downloaded, or `null`.
    table_day: date | None


class RemoteServer(NamedTuple):
    """A `serve`, as a run that spends through it knows it."""

    url: str
    token: str
    offer: Offer
    headers: Mapping[str, str] = {}  # For each call.

    def __repr__(self) -> str:
        return f"<RemoteServer {self.url}>"

    def environ(self, own: Mapping[str, str]) -> dict[str, str]:
        """The user's environment without the token, and as it would be if they had a key to each served provider."""
        environ = {name: value for name, value in own.items() if self.token not in value}
        for served in self.offer.providers:
            provider = served.provider
            if served.key_variable and not any(environ.get(name, "").strip() for name in provider.key_variables):
                environ[served.key_variable] = _NO_KEY
            if provider.url_variables and not provider.default_url:  # Each account has an address of its own.
                environ.setdefault(provider.url_variables[0], served.url)
        return environ

    def upstreams(self) -> dict[str, Upstream]:
        """Each provider as the server reaches it, with our token for its key."""
        upstreams = {}
        for served in self.offer.providers:
            provider = served.provider
            operator = BY_NAME.get(served.operator, provider)
            upstreams[served.name] = Upstream(provider, operator, served.url, served.quirks, {"token": self.token})
        return upstreams
