"""Says where a request goes and how to meter it.

A request comes to one of the gateway's base URLs, `[/t/TOKEN][/PROVIDER]/PATH`, or was intercepted.
"""

import re
from collections.abc import Mapping
from functools import lru_cache

from spendgate.budgets.value import Value
from spendgate.metering.interface import Api
from spendgate.metering.quirks import Quirks
from spendgate.providers.clouds.sigv4 import signed_by
from spendgate.providers.provider import BEARER, KEY_HEADERS, Origin, Upstream
from spendgate.providers.upstreams import Upstreams

ROUTING_HEADERS = (*KEY_HEADERS, "anthropic-version")  # A route depends on no other.

_ADDRESS = re.compile(r"(?:/t/([^/]+))?((?:/([^/]+)(?=/))?(.*))", re.DOTALL)

# Ollama's management of its models, and the tokenizers of vLLM and llama.cpp.
_LOCAL_SERVER_PATH = re.compile(r"/api/(show|pull|create|copy|delete)|/(de)?tokenize")


class Route(Value, frozen=True):
    upstream: Upstream
    api: Api
    base_url: str
    path: str  # Below the base URL.
    query: str
    quirks: Quirks
    run_token: str | None  # From the path, or given for an intercepted request. Without it, a key must be a token.
    keys: dict[str, str]  # Whatever was offered as an API key, by the header that carried it.
    own_credential: bool  # The program did not send our token, so its headers are forwarded as they came.
    is_free: bool  # One of the host's own free paths. Metering knows those of the API.
    refusal: str  # Why it cannot be sent, if it cannot.
    token_headers: tuple[str, ...]  # Those that carried our token.
    held_headers: dict[str, str]  # The held keys that go in their place.
    proxy: str | None = None  # The proxy that the program itself chose for this request.

    def __repr__(self) -> str:
        return f"<Route to {self.upstream.name}>"  # Its fields hold keys.

    @property
    def forwards_a_key(self) -> bool:
        """Whether a credential of the program's own goes to the host."""
        return self.run_token is not None and (len(self.keys) > len(self.token_headers) or "key=" in self.query)


def base_url(gateway_url: str, upstream: Upstream, run_token: str | None = None) -> str:
    """What a client of this upstream takes as its base URL."""
    provider = upstream.provider
    return f"{gateway_url}{f'/t/{run_token}' if run_token else ''}/{provider.name}{provider.version_path}"


@lru_cache(128)  # A client sends the same target and keys again and again.
def find_route(
    upstreams: Upstreams, method: str, target: str, intercepted: tuple[Origin, str] | None, *values: str | None
) -> Route:
    """`values` are those of `ROUTING_HEADERS`. `intercepted` has the host that it was sent to, and the run's token."""
    headers = {name: value for name, value in zip(ROUTING_HEADERS, values, strict=True) if value is not None}
    if intercepted:
        return intercepted_route(upstreams, *intercepted, method, target, headers)
    return route(upstreams, method, target, headers)


def route(upstreams: Upstreams, method: str, target: str, headers: Mapping[str, str]) -> Route:
    """For a request to one of the gateway's base URLs. Without a provider in it, the path tells which it is."""
    address, _, query = target.partition("?")
    match = _ADDRESS.match(address)
    assert match
    run_token, whole_path, name, path = match.groups()
    if name not in upstreams:
        name, path = _api_of(whole_path, headers), whole_path
    upstream = upstreams[name]
    provider = upstream.provider
    if provider.api == "openai" and (provider.version_path or upstream.base_path):
        for part in ("/v1", provider.sdk_path):  # The upstream's base URL already ends in these.
            path = path.removeprefix(part) if path.startswith(part + "/") else path
    elif provider.api in ("anthropic", "gemini") and not path.startswith(("/v1", "/api/", "/upload/")):
        path = ("/v1" if provider.api == "anthropic" else "/v1beta") + path
    return route_at(upstream, method, upstream.base_path + path, query, headers, run_token)


def intercepted_route(
    upstreams: Upstreams, origin: Origin, run_token: str, method: str, target: str, headers: Mapping[str, str]
) -> Route:
    """For a request that one of the run's processes sent to a model host. Its path goes there unchanged."""
    path, _, query = target.partition("?")
    candidates = upstreams.at(origin.host, origin.port)
    upstream = candidates[0]
    if len(candidates) > 1:
        api, wants_key = _api_of(path, headers), run_token in query or run_token in _keys(headers).values()
        upstream = max(
            candidates,
            key=lambda each: (
                wants_key and each.holds_credential,
                each.provider.api == api,
                path.startswith(each.base_path + "/") and len(each.base_path),
            ),
        )
    return route_at(upstream, method, path, query, headers, run_token)


def route_at(
    upstream: Upstream, method: str, path: str, query: str, headers: Mapping[str, str], run_token: str | None
) -> Route:
    keys = _keys(headers)
    if "key=" in query:  # Gemini also takes its key here.
        fields = query.split("&")
        if offered := [field for field in fields if field.startswith("key=") and run_token in (None, field[4:])]:
            keys["x-goog-api-key"] = offered[0][4:]
            query = "&".join(field for field in fields if not field.startswith("key="))
    own_credential = run_token is not None and run_token not in keys.values()

    api, base_path, below, quirks = upstream.endpoint(path)
    is_free = upstream.is_free(method, path) or (own_credential and _is_beside_the_api(upstream, method, path))
    refusal = _refusal(upstream, is_free, wants_key=set(keys.values()) == {run_token})
    url = upstream.root_url + base_path
    tokens = tuple(header for header, key in keys.items() if run_token in (None, key))
    held = upstream.auth_headers(tokens[0]) if tokens else {}
    # One token stands for all of a run's keys, and a provider's two keys may be meant for two different hosts.
    held = {header: held[header] for header in tokens if header in held and run_token} or held
    return Route(
        upstream, api, url, below, query, quirks, run_token, keys, own_credential, is_free, refusal, tokens, held
    )


def _is_beside_the_api(upstream: Upstream, method: str, path: str) -> bool:
    """A server of the user's own also has health checks, pages and files, which are no model calls."""
    if upstream.quirks.listed or not upstream.named_by:
        return False
    if method in ("GET", "HEAD"):
        return not path.startswith((f"{upstream.base_path}/" if upstream.base_path else "/v1", "/v1"))
    return bool(_LOCAL_SERVER_PATH.fullmatch(path))


def _keys(headers: Mapping[str, str]) -> dict[str, str]:
    keys = {header: value.rpartition(" ")[2] for header in KEY_HEADERS if (value := headers.get(header))}
    if "Signature=" in keys.get(BEARER, "") and (scope := signed_by(headers)):
        keys[BEARER] = scope[0]  # botocore sends a bearer key only over HTTPS, so a token may stand as the access key.
    return keys


def _api_of(path: str, headers: Mapping[str, str]) -> str:
    if "anthropic-version" in headers or path.startswith("/messages") or "/v1/messages" in path:
        return "anthropic"
    if "x-goog-api-key" in headers or path.startswith(("/v1beta/", "/v1alpha/", "/upload/v1")):
        return "gemini"
    return "openai"


def _refusal(upstream: Upstream, is_free: bool, *, wants_key: bool) -> str:
    name, host = upstream.name, upstream.origin.host
    if upstream.operator.unmeterable and not is_free:
        return f"spendgate cannot meter {host or name}, so the call was not sent. {upstream.operator.unmeterable}"
    if not upstream.base_url:
        return f"{name} has no address, so the call was not sent. Give it a url under [providers.{name}] in config.toml"
    # A free request goes on without the token. Codex, for one, shows its OpenAI key to ChatGPT's list of models.
    if wants_key and not upstream.holds_credential and not is_free:
        address = f'url = "{upstream.base_url}" and ' if upstream.named_by else ""
        return (
            f"the program sent {host} the token that stands for one of your keys, and no key is held for that host, "
            f'so the call was not sent. To send a key there, add {address}key_env = "THE_VARIABLE" '
            f"under [providers.{'NAME' if upstream.named_by else name}] in spendgate's config.toml"
        )
    return ""
