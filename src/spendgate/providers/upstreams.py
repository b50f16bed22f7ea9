"""Every address at which a model may be called: by a provider's name, and by host and port."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from spendgate.budgets.value import replace
from spendgate.errors import UsageError
from spendgate.metering.quirks import UNLISTED, Quirks
from spendgate.providers.builtin import BUILT_IN, BY_NAME
from spendgate.providers.config import Config, read_config
from spendgate.providers.discovery import Discovered, Setting, discover
from spendgate.providers.egress import Egress
from spendgate.providers.host_patterns import host_matches
from spendgate.providers.provider import Origin, Provider, Upstream, checked_url

if TYPE_CHECKING:
    from spendgate.providers.served import RemoteServer

_HOST_NAME = re.compile(r"[a-z0-9_.-]{1,253}")
_LOGIN_AND_QUERY = re.compile(r"(?<=://)[^/]*@|[?#].*")
_REMEMBERED_HOSTS = 1024
# Their variables are used for any server with the same API, so at another address nothing is known of the host.
_API_MAKERS = ("openai", "anthropic", "gemini")


class Upstreams(Mapping[str, Upstream]):
    """As a mapping: for each provider's name, the address that its base URL on the gateway leads to."""

    server: "RemoteServer | None" = None  # Under `run --server`, where calls with the run's token go instead.
    __hash__ = object.__hash__

    def __init__(
        self, environ: Mapping[str, str], config: Config, discovered: Discovered, *, uses_logins: bool
    ) -> None:
        self._uses_logins = uses_logins
        self.config = config
        self.discovered = discovered
        self.egress = Egress(environ)
        self._providers = {**BY_NAME, **config.providers}
        # By variable: every key that the program is given a token for.
        self.held_keys = {name: key for each in self._providers.values() for name, key in _keys(each, environ).items()}
        self._hosts = [
            (host, provider, quirks)
            for provider in self._providers.values()
            for host, quirks in _hosts(provider).items()
        ]
        self._by_name = {name: self._chosen(provider, environ, config) for name, provider in self._providers.items()}
        configured = [self._beside(self._providers[name], url, config.path) for name, url in config.urls.items()]
        self.declared = [each for each in self._by_name.values() if each.named_by]
        self.declared += [each for each in configured if each not in self.declared]
        for setting in discovered.addresses:
            self._declare(setting)
        self.at = lru_cache(_REMEMBERED_HOSTS)(self._at)

    def __getitem__(self, name: str) -> Upstream:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    @property
    def declared_origins(self) -> set[Origin]:
        """The addresses that the user named, at any port. Every other model host is on port 443."""
        return {upstream.origin for upstream in self.declared}

    @property
    def host_patterns(self) -> list[str]:
        """The built-in model hosts, in the form that `fnmatch` takes."""
        return [pattern for pattern, _, _ in self._hosts]

    @property
    def domains(self) -> set[str]:
        """Every model host is one of these names or IP addresses, or is below one of the names."""
        built_in = {re.sub(r".*\*[^.]*\.", "", host) for host in self.host_patterns}
        return built_in | {origin.host for origin in self.declared_origins}

    def for_client(self, base_url: str, api: str) -> Upstream:
        """The upstream of an SDK client with this base URL. At an unknown host, it is taken to speak that SDK's API."""
        url = _LOGIN_AND_QUERY.sub("", base_url).rstrip("/")
        origin = Origin.of(url)
        return max(
            self.at(origin.host, origin.port),
            key=lambda each: (
                f"{url}/".startswith(each.base_url + "/") and len(each.base_url),
                each.provider.api == api,
            ),
            default=None,
        ) or self._upstream(self._providers[api], url, "")

    def _at(self, host: str, port: int) -> tuple[Upstream, ...]:
        """`at`: the upstreams at this host and port. There is none unless it is a model host.

        What the user set up for this very host comes first.
        """
        host = host.lower().rstrip(".").strip("[]")
        found = [upstream for upstream in self.declared if upstream.origin[1:] == (host, port)]
        if port == 443 and (listed := self._listed(host)):
            built_in = self._beside(listed[0], str(Origin("https", host, port)) + _path(listed[0].default_url))
            if listed[0].client_picks_host:
                chosen = [each for each in self._by_name.values() if each.base_url and each.origin == built_in.origin]
                found += [each for each in chosen if not each.named_by]
            found.append(built_in)
        return tuple(found)

    def _listed(self, host: str) -> tuple[Provider, Quirks] | None:
        for pattern, provider, quirks in self._hosts if _HOST_NAME.fullmatch(host) else ():
            if host_matches(host, pattern):
                provider = self._as_at(provider, f"https://{host}")
                return provider, _with_users(quirks or provider.quirks, provider.quirks)
        return None

    def _chosen(self, provider: Provider, environ: Mapping[str, str], config: Config) -> Upstream:
        """The environment's address, else the configuration's, else the default."""
        if variable := next((name for name in provider.url_variables if environ.get(name, "").strip()), ""):
            url, named_by = variable_url(provider, variable, environ[variable]), variable
        elif provider.name in config.urls:
            url, named_by = config.urls[provider.name], config.path
        else:
            url, named_by = provider.url_from(environ) if provider.url_from else provider.default_url, ""
        signer = provider.make_signer(environ, self._uses_logins) if provider.make_signer else None
        return self._upstream(provider, url, named_by, keys=self._keys_at(provider, url), signer=signer)

    def _declare(self, setting: Setting) -> None:
        """Makes a model host of an address from `.env` or an agent's settings. No held key is sent to it."""
        owners = (each for each in self._providers.values() if setting.variable in each.url_variables)
        provider = next(owners, self._providers["openai"])
        try:
            url = checked_url(_LOGIN_AND_QUERY.sub("", setting.value), provider.api, setting.source)
        except UsageError:
            return
        origin = Origin.of(url)
        if not any(each.provider.api == provider.api or not each.named_by for each in self._at(*origin[1:])):
            upstream = self._upstream(provider, url, setting.source)
            self.declared.append(dataclasses.replace(upstream, operator=upstream.operator._replace(name=origin.host)))

    def _beside(self, provider: Provider, url: str, named_by: str = "") -> Upstream:
        """The provider at another of its own addresses, with the same credentials."""
        if provider.host_per_account and not named_by:
            return self._upstream(provider, url, named_by)
        signer = self._by_name[provider.name].signer
        return self._upstream(provider, url, named_by, keys=self._keys_at(provider, url), signer=signer)

    def _as_at(self, provider: Provider, url: str) -> Provider:
        """What the configuration says of a built-in provider beside an address holds at that address only."""
        configured = self.config.urls.get(provider.name)
        is_elsewhere = configured and Origin.of(configured) != Origin.of(url)
        return BY_NAME.get(provider.name, provider) if is_elsewhere else provider

    def _keys_at(self, provider: Provider, url: str) -> dict[str, str]:
        return _keys(self._as_at(provider, url), self.held_keys)

    def _upstream(self, provider: Provider, url: str, named_by: str, **credentials: Any) -> Upstream:
        provider = self._as_at(provider, url)
        operator, quirks = provider, provider.quirks
        if url == provider.default_url:
            pass
        elif listed := self._listed(Origin.of(url).host):
            operator, quirks = listed[0], _with_users(listed[1], provider.quirks)
        elif provider.name in _API_MAKERS:
            quirks = _with_users(UNLISTED, provider.quirks)
        return Upstream(provider, operator, url, quirks, named_by=named_by, **credentials)


def read_upstreams(environ: Mapping[str, str], command: Sequence[str] | None = None) -> Upstreams:
    """From the environment and the user's configuration. For a command, also from `.env` and agents' settings."""
    discovered = Discovered() if command is None else discovered_for(environ, command)
    return Upstreams(environ, read_config(environ), discovered, uses_logins=command is None)


def discovered_for(environ: Mapping[str, str], command: Sequence[str]) -> Discovered:
    return discover(environ, command, {variable for provider in BUILT_IN for variable in provider.url_variables})


def variable_url(provider: Provider, variable: str, value: str) -> str:
    """The base URL that one of a provider's address variables stands for."""
    url = checked_url(value, provider.api, variable)
    return url.removesuffix(provider.sdk_path) + provider.sdk_path if variable == provider.url_variables[0] else url


def _hosts(provider: Provider) -> Mapping[str, Quirks | None]:
    default = {provider.default_url.split("/")[2]: None} if provider.default_url else {}
    return {**default, **provider.other_hosts}


def _path(url: str) -> str:
    return "/".join(["", *url.split("/")[3:]]).rstrip("/")


def _with_users(quirks: Quirks, configured: Quirks) -> Quirks:
    """A host's quirks, with the prices, model names and zone that the user configured."""
    if not (configured.prices or configured.models or configured.surcharges):
        return quirks
    prices, models = {**quirks.prices, **configured.prices}, {**quirks.models, **configured.models}
    return replace(quirks, prices=prices, models=models, surcharges=configured.surcharges or quirks.surcharges)


def _keys(provider: Provider, environ: Mapping[str, str]) -> dict[str, str]:
    keys = {name: key for name in provider.key_variables if (key := environ.get(name, "").strip())}
    for name, key in keys.items():
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{name} has a character that no key has, such as a line break; set it again")
    return keys
