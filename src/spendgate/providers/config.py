"""Reads the user's `config.toml`: more providers, their prices, and where alerts go. It holds no keys."""

import os
import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, get_args
from urllib.parse import urlsplit

from spendgate.budgets.text_files import read_text
from spendgate.budgets.value import replace
from spendgate.errors import UsageError
from spendgate.metering.interface import Api
from spendgate.metering.pricing.price import Price
from spendgate.providers.builtin import BUILT_IN
from spendgate.providers.clouds.azure import ZONES
from spendgate.providers.provider import AS_SENT, Origin, Provider, checked_url

VARIABLE = "SPENDGATE_CONFIG"
MAX_BYTES = 1024 * 1024

_PROVIDER_KEYS = ("url", "api", "key_env", "prices", "models", "zone", "free_paths")
_PROVIDER_NAME = re.compile(r"[a-z][a-z0-9_-]{0,39}")
# With these, a gateway address that leaves the provider out would be read as naming one.
_RESERVED_NAME = re.compile(r"t|v\d.*|api|chat|responses|models?|messages|moderations|embeddings|images|audio|files")
_VARIABLE_NAME = re.compile(r"[A-Z_][A-Z0-9_]{0,99}|[a-z_]{1,40}")
_FREE_PATH = re.compile(r"(GET|POST|PUT|PATCH|DELETE) /[\w./*@:=-]*")


class Alerts(NamedTuple):
    webhook: str = ""  # Empty: no alert is sent.
    at: tuple[int, ...] = (80,)  # Percentages of a limit, in rising order. The first refusal always alerts.


class Config(NamedTuple):
    path: str = ""  # Where it was looked for.
    providers: Mapping[str, Provider] = {}  # Those that it adds, and the built-in ones that it changes.
    urls: Mapping[str, str] = {}  # The addresses that it gives, by provider.
    alerts: Alerts = Alerts()


def config_path(environ: Mapping[str, str]) -> str:
    folder = environ.get("XDG_CONFIG_HOME") or os.path.join(environ.get("HOME") or Path.home(), ".config")
    return environ.get(VARIABLE) or os.path.join(folder, "spendgate", "config.toml")


def read_config(environ: Mapping[str, str]) -> Config:
    """The file may be missing, unless SPENDGATE_CONFIG names it."""
    path = config_path(environ)
    try:
        text = read_text(path, MAX_BYTES, f"correct that, or name a file in {VARIABLE}")
    except UsageError as error:
        if isinstance(error.__cause__, FileNotFoundError | NotADirectoryError) and not environ.get(VARIABLE):
            return Config(path)
        raise
    try:
        return _config(path, _parsed(text))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _parsed(text: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "nested too deeply" if isinstance(error, RecursionError) else error
        raise UsageError(f'it is not valid TOML: {cause}. Write each setting as in url = "https://…"') from None


def _config(path: str, document: dict[str, Any]) -> Config:
    _table(document, "", ("providers", "alerts"))
    providers, urls = {}, {}
    for name, entry in _table(document.get("providers", {}), "providers").items():
        key = f"providers.{name}"
        if not _PROVIDER_NAME.fullmatch(name) or _RESERVED_NAME.fullmatch(name):
            raise UsageError(f"{key!r} cannot name a provider; use lower-case letters and digits, as in providers.corp")
        providers[name] = _provider(name, _table(entry, key, _PROVIDER_KEYS), key)
        if "url" in entry:
            urls[name] = checked_url(str(entry["url"]), providers[name].api, f"{key}.url")
    return Config(path, providers, urls, _alerts(_table(document.get("alerts", {}), "alerts", Alerts._fields)))


def _provider(name: str, entry: dict[str, Any], key: str) -> Provider:
    provider = next((each for each in BUILT_IN if each.name == name), None)
    api = entry.get("api", provider.api if provider else "openai")
    if api not in get_args(Api):
        raise UsageError(f"{key}.api must be one of {', '.join(get_args(Api))}")
    if provider is None:
        if "url" not in entry:
            raise UsageError(f'{key} is not built in, so it needs an address; add url = "https://llm.example.com/v1"')
        provider = new_provider(name, api, checked_url(str(entry["url"]), api, f"{key}.url"))
    elif api != provider.api:
        raise UsageError(f"{key}.api is always {provider.api}; for another API, give the provider a name of its own")

    key_variables = dict(provider.key_variables)
    if "key_env" in entry:
        if not _VARIABLE_NAME.fullmatch(variable := str(entry["key_env"])) or not isinstance(entry["key_env"], str):
            raise UsageError(f'{key}.key_env must be the name of a variable, never the key, as in "CORP_LLM_KEY"')
        key_variables = {variable: next(iter(key_variables.values()), AS_SENT), **key_variables}
    prices = {model: _price(rates, f"{key}.prices.{model}") for model, rates in _by_model(entry, key, "prices").items()}
    models = {
        model: _model(listed, f"{key}.models.{model}") for model, listed in _by_model(entry, key, "models").items()
    }
    free_paths = [provider.free_paths, *_free_paths(entry.get("free_paths", []), f"{key}.free_paths")]
    quirks = replace(provider.quirks, prices=prices, models={**provider.quirks.models, **models})
    if "zone" in entry:
        quirks = replace(quirks, surcharges=_zone(entry["zone"], provider, f"{key}.zone"))
    return provider._replace(
        key_variables=key_variables,
        quirks=quirks,
        free_paths="|".join(filter(None, free_paths)),
    )


def new_provider(name: str, api: Api, url: str) -> Provider:
    """At a cloud's host, or with Bedrock's API, it has that cloud's paths, prices and logins, but not its keys."""
    host = Origin.of(url).host
    for cloud in (each for each in BUILT_IN if each.client_picks_host):
        if any(fnmatchcase(host, pattern) for pattern in cloud.other_hosts) or api == cloud.name == "bedrock":
            return cloud._replace(name=name, url_variables=(), key_variables={}, other_hosts={}, url_from=None)
    return Provider(name, api, "")


def _zone(zone: object, provider: Provider, key: str) -> tuple[tuple[str, int], ...]:
    if provider.quirks.price_list != "azure":
        raise UsageError(f"{key} applies only to Azure's deployments; remove it")
    if (surcharges := ZONES.get(str(zone).strip().lower())) is None:
        raise UsageError(f"{key} must be one of {', '.join(ZONES)}")
    return surcharges


def _table(value: object, key: str, known: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{key} must be a table; start it with a line such as [{key}]")
    for name in value if known else ():
        if name not in known:
            raise UsageError(f"{f'{key}.{name}'.lstrip('.')!r} is not a setting; use one of {', '.join(known)}")
    return value


def _by_model(entry: dict[str, Any], key: str, setting: str) -> dict[str, object]:
    """By lower-case name. TOML reads an unquoted `gpt-4.1` as a table inside a table, so those are joined again."""
    found: dict[str, object] = {}
    pending = list(_table(entry.get(setting, {}), f"{key}.{setting}").items())
    while pending:
        name, value = pending.pop()
        if isinstance(value, dict) and value and len(name) < 200:
            pending += [(f"{name}.{rest}", inner) for rest, inner in value.items()]
        elif found.setdefault(name.strip().lower(), value) != value:
            raise UsageError(f"{key}.{setting} names {name!r} twice, as case does not count; keep one")
    return found


def _price(rates: object, key: str) -> Price:
    if not isinstance(rates, list) or not 2 <= len(rates) <= 4:
        raise UsageError(
            f"{key} is not a price; give a model [IN, OUT] or [IN, OUT, CACHE_READ, CACHE_WRITE] "
            "in dollars per million tokens, as in my-model = [1.5, 6]"
        )
    try:
        return Price.parse(*rates)
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from None


def _model(listed: object, key: str) -> str:
    if not isinstance(listed, str) or not listed.strip():
        raise UsageError(f'{key} must be the listed model that it stands for, such as "gpt-4o"')
    return listed.strip()


def _free_paths(paths: object, key: str) -> list[str]:
    if not isinstance(paths, list) or not all(isinstance(path, str) and _FREE_PATH.fullmatch(path) for path in paths):
        raise UsageError(f'{key} must list methods and paths, as in ["GET /health", "POST /v1/tokenize/*"]')
    return [re.escape(path).replace(r"\*", r"\w[\w.@:=-]*") for path in paths]


def _alerts(entry: dict[str, Any]) -> Alerts:
    if not entry:
        return Alerts()
    webhook, percentages = str(entry.get("webhook", "")).strip(), entry.get("at", list(Alerts().at))
    try:
        parts = urlsplit(webhook)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and webhook.isprintable()
    except ValueError:
        usable = False
    if not usable:
        raise UsageError('alerts.webhook must be an address to post to, as in webhook = "https://hooks.example/spend"')
    if not isinstance(percentages, list) or not all(type(at) is int and 0 < at <= 100 for at in percentages):
        raise UsageError("alerts.at must list whole percentages from 1 to 100, as in at = [50, 80]")
    return Alerts(webhook, tuple(sorted(set(percentages))))
