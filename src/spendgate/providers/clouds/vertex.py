"""Vertex AI, which serves Gemini, Claude and OpenAI's dialect below one project and location."""

import re
from collections.abc import Mapping
from datetime import date

from spendgate.budgets.value import replace
from spendgate.metering.quirks import Quirks
from spendgate.providers.clouds.oauth import GoogleSigner
from spendgate.providers.provider import Endpoint, Provider, Signer, Upstream

GLOBAL_HOST = "aiplatform.googleapis.com"

_REGIONAL = ((r"claude-[a-z]+-(4-[5-9]|[5-9])|gemini-(3\.1-flash|3\.[5-9]|[4-9])", 110),)
_NAME = r"\w[\w.:-]*"  # An old project's id has a domain and a colon.
_PATH = re.compile(
    rf"(?:/v1(?:beta1)?)?/projects/{_NAME}/locations/(?P<location>[\w-]+)"
    r"(?:(?P<openai>/endpoints/openapi|/publishers/openai/v1)|(?P<anthropic>/publishers/anthropic))?(?=/)",
    re.ASCII,
)


def _locate(upstream: Upstream, path: str) -> Endpoint:
    base_path = upstream.base_path.removesuffix("/v1")
    base_path = base_path if path.startswith(base_path + "/") else ""
    found, host = _PATH.match(path, len(base_path)), upstream.origin.host
    regional = found["location"] != "global" if found else "aiplatform" in host and host != GLOBAL_HOST
    quirks = replace(upstream.quirks, surcharges=_REGIONAL) if regional else upstream.quirks
    if found and found["openai"]:
        return Endpoint("openai", path[: found.end()], path[found.end() :], replace(quirks, listed=False))
    return Endpoint(
        "anthropic" if found and found["anthropic"] else "gemini", base_path, path[len(base_path) :], quirks
    )


def _setting(environ: Mapping[str, str], *names: str) -> str:
    values = (environ.get(name, "").strip() for name in names)
    return next((value for value in values if re.fullmatch(_NAME, value, re.ASCII)), "")


def _project(environ: Mapping[str, str]) -> str:
    return _setting(environ, "GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID", "VERTEXAI_PROJECT")


def _location(environ: Mapping[str, str]) -> str:
    location = _setting(environ, "GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION", "VERTEXAI_LOCATION")
    return location if re.fullmatch(r"[a-z0-9-]+", location) else "global"


def is_chosen(environ: Mapping[str, str]) -> bool:
    """Whether Google's SDKs will call Vertex AI in place of the Gemini API."""
    return _setting(environ, "GOOGLE_GENAI_USE_ENTERPRISE", "GOOGLE_GENAI_USE_VERTEXAI").lower() in ("true", "1")


def _url(environ: Mapping[str, str]) -> str:
    if not (_project(environ) or is_chosen(environ)):
        return ""
    location = _location(environ)
    if location in ("us", "eu"):
        return f"https://aiplatform.{location}.rep.googleapis.com"
    return f"https://{GLOBAL_HOST}" if location == "global" else f"https://{location}-{GLOBAL_HOST}"


def _signer(environ: Mapping[str, str], uses_logins: bool) -> Signer | None:
    return GoogleSigner(_project(environ), _location(environ)) if uses_logins else None


VERTEX_AI = Provider(
    "vertex",
    "anthropic",  # Of its clients, only Claude's leave the version out of their paths.
    "",
    ("GOOGLE_VERTEX_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL"),
    {"GOOGLE_API_KEY": "x-goog-api-key"},
    # The Gemini API has since rerouted this model to a cheaper one, and the table follows it.
    Quirks(price_list="google", region_in_address=True, prices_as_of={"gemini-2.5-pro": date(2026, 11, 30)}),
    dict.fromkeys((GLOBAL_HOST, f"*-{GLOBAL_HOST}", "aiplatform.*.rep.googleapis.com")),
    locate=_locate,
    make_signer=_signer,
    url_from=_url,
    client_picks_host=True,
)

GOOGLE_CLOUD = (
    VERTEX_AI,
    Provider(
        "vertex-mtls",
        "gemini",
        "",
        other_hosts=dict.fromkeys(("aiplatform.mtls.googleapis.com", "*-aiplatform.mtls.googleapis.com")),
        unmeterable="It needs the program's own certificate; export GOOGLE_API_USE_CLIENT_CERTIFICATE=false",
    ),
    Provider(
        "anthropic-google",
        "anthropic",
        "",
        ("ANTHROPIC_GOOGLE_CLOUD_BASE_URL",),
        quirks=Quirks(price_list="anthropic"),
        other_hosts={"claude.googleapis.com": None},
        make_signer=_signer,
        client_picks_host=True,
    ),
)
