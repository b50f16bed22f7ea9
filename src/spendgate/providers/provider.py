"""A provider as data, and an upstream: that provider at one address, with the credentials that we hold for it."""

import ipaddress
import re
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast
from urllib.parse import urlsplit

from spendgate.errors import UsageError
from spendgate.metering.quirks import UNLISTED, Quirks

if TYPE_CHECKING:
    from spendgate.metering.interface import Api

BEARER = "authorization"
KEY_HEADERS = (BEARER, "x-api-key", "x-goog-api-key", "api-key")
AS_SENT = ""  # In place of a header's name: the key goes in the header that carried the token.

_SHORTEST_SECRET = 8
# One host may speak several APIs, each below a path of its own. The group that matches is named for the API.
_API_ENDING = re.compile(
    r"(?P<base>(?:/\w[\w.@-]*){0,16}?)"
    r"(?:(?P<openai>/chat/completions|/embeddings|/responses(?:/.*)?)"
    r"|(?P<anthropic>/v1/messages(?:/count_tokens)?)"
    r"|(?P<gemini>/v1(?:alpha|beta1?)?/(?:projects/.*/)?(?:publishers/google/)?models/[^/]*:\w+))",
    re.ASCII,
)
_NAMES_A_MODEL = re.compile(r"/(deployments|engines|models?)/", re.IGNORECASE)  # That would win over the body's.
_VERSION = re.compile(r"(/v\d\w*(/openai)?(?=/))?")


class Origin(NamedTuple):
    """The scheme, host and port of an address. The host is in lower case, an IPv6 one short and unbracketed."""

    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> "Origin":
        parts = urlsplit(url)
        host = (parts.hostname or "").rstrip(".")
        host = str(ipaddress.ip_address(host)) if ":" in host else host
        return cls(parts.scheme, host, parts.port or _default_port(parts.scheme))

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}{'' if self.port == _default_port(self.scheme) else f':{self.port}'}"


class Endpoint(NamedTuple):
    """How to meter one request. `base_path + path` is the path that is sent to the host."""

    api: "Api"
    base_path: str
    path: str
    quirks: Quirks


class Signer(Protocol):
    """A credential that must be computed for each request, or renewed."""

    @property
    def holds_credential(self) -> bool:
        """Whether it can sign in place of a token."""

    @property
    def secrets(self) -> list[str]:
        """What it has put in headers, and an upstream might quote."""

    async def uneditable(self, url: str, headers: Mapping[str, str]) -> str:
        """Why a request with the program's own credential must go as it came. Empty if it may be edited."""

    async def sign(
        self, method: str, url: str, headers: MutableMapping[str, str], body: bytes, *, for_token: bool
    ) -> str:
        """Edits the headers of a request as it is about to be sent, and returns its URL. It never blocks the loop.

        With `for_token`, our token has been taken out and any held key put in. Without, the headers carry the
        program's own credential. A `CredentialError` means that the request is not sent.
        """


class Provider(NamedTuple):
    name: str  # Also its path on the gateway.
    api: "Api"
    default_url: str  # Empty where each account has its own address.
    url_variables: tuple[str, ...] = ()  # The first that is set wins.
    key_variables: Mapping[str, str] = {}  # Variable to the header that carries it. For one header, the first set wins.
    quirks: Quirks = UNLISTED
    other_hosts: Mapping[str, Quirks | None] = {}  # On port 443, with quirks where they differ. `*` matches any text.
    sdk_path: str = ""  # What its own SDK adds to the address in the first of `url_variables`.
    free_paths: str = ""  # A regular expression for "METHOD /whole/path": what bills nothing, beyond its API's own.
    unmeterable: str = ""  # What to do instead, if we cannot meter its API. Only its free paths are then served.
    # Given a request's whole path. Where it is unset or returns None, the path's ending decides.
    locate: "Callable[[Upstream, str], Endpoint | None] | None" = None
    # Given the environment, and whether to use this machine's cloud logins. Under a run, the program has them.
    make_signer: Callable[[Mapping[str, str], bool], Signer | None] | None = None
    url_from: Callable[[Mapping[str, str]], str] | None = None  # The default address, if the environment decides it.
    client_picks_host: bool = (
        False  # A program may choose the region in code, so no address is set that the user did not.
    )
    host_per_account: bool = False  # Anyone can own one of its hosts, so credentials go only to the one that was named.

    @property
    def version_path(self) -> str:
        """What its clients expect a base URL to end in."""
        return "/v1" if self.api == "openai" and self.default_url.count("/") != 2 and not self.client_picks_host else ""


@dataclass(frozen=True)
class Upstream:
    provider: Provider  # Whose variables name the address and the keys.
    operator: Provider  # Who answers there. It differs where, say, OPENAI_BASE_URL names Groq.
    base_url: str  # Empty if the provider has no default address and none was given.
    quirks: Quirks
    keys: Mapping[str, str] = field(default_factory=dict)  # The user's key variables that are set, with their values.
    signer: Signer | None = None
    named_by: str = ""  # The variable or file that gave the address. Empty for a built-in one.

    def __repr__(self) -> str:
        return f"<Upstream {self.provider.name}>"

    @cached_property
    def origin(self) -> Origin:
        return Origin.of(self.base_url)

    @cached_property
    def root_url(self) -> str:
        return str(self.origin)

    @cached_property
    def base_path(self) -> str:
        return urlsplit(self.base_url).path

    @cached_property
    def name(self) -> str:
        """What receipts and reports call it."""
        return self.operator.name

    @cached_property
    def holds_credential(self) -> bool:
        return bool(self.keys) or bool(self.signer and self.signer.holds_credential)

    @property
    def is_set_up(self) -> bool:
        """Whether the user gave it a credential, or the address of a server that may need none."""
        return bool(self.base_url) and (self.holds_credential or bool(self.named_by))

    @cached_property
    def secrets(self) -> list[str]:
        """The keys worth looking for in text. Anything shorter is a placeholder, and could be an ordinary word."""
        return [key for key in self.keys.values() if len(key) >= _SHORTEST_SECRET]

    def endpoint(self, path: str) -> Endpoint:
        """How to meter a request for this whole path."""
        if self.operator.locate and (located := self.operator.locate(self, path)):
            return located
        base_path = self.base_path if path.startswith(self.base_path + "/") else ""
        ending = _API_ENDING.fullmatch(path)
        if ending and not _NAMES_A_MODEL.search(ending["base"], len(base_path)):
            return Endpoint(cast("Api", ending.lastgroup), ending["base"], path[ending.end("base") :], self.quirks)
        api = self.provider.api
        if api == "openai" and not base_path and (version := _VERSION.match(path)):
            base_path = version[0]
        return Endpoint(api, base_path, path[len(base_path) :], self.quirks)

    def is_free(self, method: str, path: str) -> bool:
        """Whether this is one of the host's own free paths. Metering knows those of the API."""
        pattern = self.operator.free_paths
        if not pattern or (method == "POST" and _API_ENDING.fullmatch(path)):  # No pattern makes a model call free.
            return False
        return bool(re.fullmatch(pattern, f"{'GET' if method == 'HEAD' else method} {path}"))

    def auth_headers(self, token_header: str = BEARER) -> dict[str, str]:
        """The held keys, for a request whose token came in this header."""
        headers: dict[str, str] = {}
        for variable, key in self.keys.items():
            header = self.provider.key_variables.get(variable) or token_header
            headers.setdefault(header, f"Bearer {key}" if header == BEARER else key)
        return headers


def checked_url(text: str, api: "Api", named_by: str) -> str:
    """A base URL in the form that `Upstream` keeps."""
    url = text.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and Origin.of(url).host and parts.port != 0
        usable = usable and not (parts.query or parts.fragment or parts.username)
        usable = usable and url.isascii() and url.isprintable() and not {" ", "*"}.intersection(url)
    except ValueError:
        usable = False
    if not usable:
        raise UsageError(
            f"{named_by} must be an http:// or https:// address without a login or query, "
            "such as https://llm.example.com/v1"
        )
    # Some clients put the version in these base URLs, and others in each path. Our paths carry it.
    return url if api == "openai" else url.removesuffix("/v1").removesuffix("/v1beta")


def _default_port(scheme: str) -> int:
    return 80 if scheme == "http" else 443
