"""Google's and Microsoft Entra's access tokens, which last about an hour."""

import re
import time
from collections.abc import Callable, Mapping, MutableMapping
from datetime import UTC
from typing import Any
from urllib.parse import unquote

from spendgate.errors import CredentialError
from spendgate.providers.clouds.renewal import CredentialSource, RenewedCredential
from spendgate.providers.provider import BEARER

RENEW_AHEAD_S = 300.0
GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
ENTRA_SCOPE = "https://cognitiveservices.azure.com/.default"
FOUNDRY_SCOPE = "https://ai.azure.com/.default"

_GOOGLE = CredentialSource(
    "Google Cloud", "gcp", "Renew them where spendgate runs, as with `gcloud auth application-default login`"
)
_ENTRA = CredentialSource(
    "Azure", "azure", "Renew them where spendgate runs, as with `az login`, or export a key there"
)
_WITHOUT_PROJECT = re.compile(r"(/v1(?:beta1)?)(?=/publishers/google/models/[^/]*:)")
_PROJECT = re.compile(r"(?<=/projects/)[^/]*")

_Fetch = Callable[[], tuple[dict[str, str], float]]


class _OAuthSigner:
    """A `Signer` that puts the operator's access token in place of ours."""

    holds_credential = True

    def __init__(self, source: CredentialSource, fetch: _Fetch) -> None:
        self._headers = RenewedCredential(source, fetch)

    @property
    def secrets(self) -> list[str]:
        return [self._headers.latest[BEARER].removeprefix("Bearer ")] if self._headers.latest else []

    async def uneditable(self, url: str, headers: Mapping[str, str]) -> str:
        return ""


class EntraSigner(_OAuthSigner):
    def __init__(self, scope: str) -> None:
        super().__init__(_ENTRA, lambda: _entra_headers(scope))

    async def sign(
        self, method: str, url: str, headers: MutableMapping[str, str], body: bytes, *, for_token: bool
    ) -> str:
        if for_token and not any(name in headers for name in (BEARER, "api-key", "x-api-key")):
            headers.update(await self._headers.get())
        return url


class GoogleSigner(_OAuthSigner):
    """It also keeps a token to the operator's project, as the operator's credential may reach others."""

    def __init__(self, project: str, location: str) -> None:
        super().__init__(_GOOGLE, _google_headers)
        self._project, self._location = project, location
        self.base_url = ""  # The operator's own address. A project that it names is left as it is.

    async def sign(
        self, method: str, url: str, headers: MutableMapping[str, str], body: bytes, *, for_token: bool
    ) -> str:
        if not for_token:
            return url
        address, _, query = url.partition("?")
        address = self._in_our_project(address)
        # `$userProject` chooses the project that is billed, as the header `x-goog-user-project` does.
        fields = [field for field in query.split("&") if "project" not in unquote(field.partition("=")[0]).lower()]
        # An API key serves only Gemini, and is used only where no project is set.
        if "x-goog-api-key" not in headers or self._project or "/publishers/google/" not in address:
            for name in ("x-goog-api-key", "x-goog-user-project"):
                while name in headers:
                    del headers[name]
            headers.update(await self._headers.get())
        return f"{address}?{'&'.join(fields)}".removesuffix("?")

    def _in_our_project(self, address: str) -> str:
        own = self.base_url if address.startswith(f"{self.base_url}/") else ""
        chosen = address[len(own) :]
        if self._project:
            # A client that takes our token for an API key leaves the project out.
            chosen = _WITHOUT_PROJECT.sub(rf"\1/projects/{self._project}/locations/{self._location}", chosen, count=1)
            return own + _PROJECT.sub(self._project, chosen)
        if _PROJECT.search(chosen):
            raise CredentialError(
                "the call names a Google Cloud project, which only the operator may choose. "
                "Export GOOGLE_CLOUD_PROJECT where spendgate runs"
            )
        return address


def _until(expiry: float) -> float:
    """A metadata server may hand out the same token until its last minutes, so halve what little is left."""
    return expiry - min(RENEW_AHEAD_S, (expiry - time.time()) / 2)


def _google_headers() -> tuple[dict[str, str], float]:
    import google.auth
    from google.auth.transport.requests import Request

    credentials: Any = google.auth.default(scopes=[GOOGLE_SCOPE])[0]
    credentials.refresh(Request())
    headers: dict[str, str] = {}
    credentials.apply(headers)
    expiry = credentials.expiry.replace(tzinfo=UTC).timestamp() if credentials.expiry else time.time() + 3600
    return headers, _until(expiry)


def _entra_headers(scope: str) -> tuple[dict[str, str], float]:
    from azure.identity import DefaultAzureCredential

    with DefaultAzureCredential() as credential:
        token = credential.get_token(scope)
    return {BEARER: f"Bearer {token.token}"}, _until(token.expires_on)
