"""Azure OpenAI and Foundry, where each resource has a host of its own and its owner names the deployments."""

import re
from collections.abc import Callable, Mapping

from spendgate.budgets.value import replace
from spendgate.metering.models import traits
from spendgate.metering.quirks import Quirks
from spendgate.providers.clouds.oauth import ENTRA_SCOPE, FOUNDRY_SCOPE, EntraSigner
from spendgate.providers.provider import BEARER, Endpoint, Provider, Signer, Upstream

# What a deployment's zone adds to the Global prices. Neither its address nor its replies show the zone.
ZONES: Mapping[str, tuple[tuple[str, int], ...]] = {
    "global": (("", 100),),
    "us": (("embedding", 100), ("", 110)),
    "eu": (("embedding", 100), ("gpt-[6-9]", 120), ("", 110)),
    "us-gov": (("embedding", 114), ("", 138)),
}

_PATH = re.compile(
    r"(?P<base>(?:/api/projects/\w[\w-]*)?(?:/openai)?/deployments/(?P<deployment>\w[\w.-]{0,200})"
    r"|(?:/api/projects/\w[\w-]*)?/openai(?:/v1)?)(?=/)",
    re.ASCII,
)
_QUIRKS = Quirks(
    listed=False,
    price_list="azure",
    billed_errors="content_filter|context_length_exceeded",  # Azure charges for a prompt that it has processed.
    unpriced_advice=(
        'If it is a deployment, name its model: add models = { DEPLOYMENT = "gpt-4o" } '
        "under [providers.azure] in spendgate's config.toml"
    ),
)


def _locate(upstream: Upstream, path: str) -> Endpoint | None:
    """A deployment in the path wins over the model in the body."""
    base_length = len(upstream.base_path) if path.startswith(upstream.base_path + "/") else 0
    found = _PATH.search(path)  # It may start inside the base URL: a client's ends in `/openai`, or in a deployment.
    if found is None or found.start() > base_length:
        return None
    quirks = upstream.quirks
    if name := found["deployment"]:  # The dated API, whose older versions reject the fields that came after them.
        limit_field = "" if traits(quirks.models.get(name.lower(), name)).reasons else "max_tokens"
        quirks = replace(quirks, deployment=name, limit_field=limit_field, takes_service_tier=False)
    return Endpoint("openai", path[: found.end()], path[found.end() :], quirks)


def _entra(scope: str) -> Callable[[Mapping[str, str], bool], Signer | None]:
    return lambda environ, uses_logins: EntraSigner(scope) if uses_logins else None


def _foundry_url(environ: Mapping[str, str]) -> str:
    resource = environ.get("ANTHROPIC_FOUNDRY_RESOURCE", "").strip().lower()
    return f"https://{resource}.services.ai.azure.com/anthropic" if re.fullmatch(r"[a-z0-9-]+", resource) else ""


AZURE_OPENAI = Provider(
    "azure",
    "openai",
    "",
    ("AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE"),
    {
        **dict.fromkeys(("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"), "api-key"),
        **dict.fromkeys(("AZURE_OPENAI_AD_TOKEN", "AZURE_AD_TOKEN"), BEARER),
    },
    _QUIRKS,
    {
        **dict.fromkeys(("*.openai.azure.com", "*.services.ai.azure.com", "*.cognitiveservices.azure.com")),
        "*.openai.azure.us": replace(_QUIRKS, surcharges=ZONES["us-gov"]),
    },
    locate=_locate,
    make_signer=_entra(ENTRA_SCOPE),
    client_picks_host=True,
    host_per_account=True,
)

AZURE = (
    AZURE_OPENAI,
    AZURE_OPENAI._replace(
        name="foundry",
        api="anthropic",
        url_variables=("ANTHROPIC_FOUNDRY_BASE_URL",),
        key_variables={"ANTHROPIC_FOUNDRY_API_KEY": "x-api-key", "ANTHROPIC_FOUNDRY_AUTH_TOKEN": BEARER},
        other_hosts={},
        make_signer=_entra(FOUNDRY_SCOPE),
        url_from=_foundry_url,
    ),
    AZURE_OPENAI._replace(
        name="azure-ai",  # Foundry's other models, as LiteLLM names them.
        url_variables=("AZURE_AI_API_BASE",),
        key_variables={"AZURE_AI_API_KEY": BEARER},
        other_hosts={"*.models.ai.azure.com": None},
    ),
)
