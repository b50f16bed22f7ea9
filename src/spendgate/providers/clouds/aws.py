"""Bedrock, and the other hosts at which AWS serves models."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache

from spendgate.budgets.value import replace
from spendgate.metering.quirks import Quirks
from spendgate.providers.clouds.sigv4 import AwsSigner, region_in, region_of
from spendgate.providers.provider import BEARER, Endpoint, Provider, Upstream

# The price table has the rates of the first three regions. Elsewhere each model has a surcharge of its own, and the
# highest one that is known for the region is charged. The first prefix that matches wins.
_REGION_PERCENT = {
    "us-east-1": 100, "us-east-2": 100, "us-west-2": 100, "us-west-1": 130, "us-gov-": 123, "ca-": 117,
    "eu-west-2": 165, "eu-south-1": 165, "eu-west-3": 149, "eu-": 134, "ap-": 137, "il-": 127, "": 170,
}  # fmt: skip
_SAME_IN_EVERY_REGION = r"claude-|gpt-[5-9]"
_GOVERNMENT_CLAUDE = ((r"claude-(3|[a-z]+-4-(1|2025))", 120), ("claude-", 110))  # The table has 10% for later ones.
_REGION = "[a-z][a-z]-*"  # Never `s3`, below which anyone can take a name.

_PATH = re.compile(r"(?P<dialect>/openai/v1|/v1(?!/messages))(?=/)|(?P<claude>(?:/anthropic)?)(?=/v1/)")
_QUIRKS = Quirks(
    listed=False,
    price_list="aws",
    region_in_address=True,
    models={f"openai.gpt-oss-{size}": f"openai.gpt-oss-{size}-1:0" for size in ("20b", "120b")},  # Mantle's names.
    unpriced_advice=(
        'If it is the ARN of a profile or deployment, name its model: add models = { "ARN" = "MODEL-ID" } '
        "under [providers.bedrock] in spendgate's config.toml"
    ),
)


@lru_cache(maxsize=64)
def _surcharges(region: str) -> tuple[tuple[str, int], ...]:
    percent = next(percent for prefix, percent in _REGION_PERCENT.items() if region.startswith(prefix))
    exceptions = _GOVERNMENT_CLAUDE if region.startswith("us-gov-") else ((_SAME_IN_EVERY_REGION, 100),)
    return (*exceptions, ("", percent)) if region and percent != 100 else ()


def _locate(upstream: Upstream, path: str) -> Endpoint:
    region = region_of(upstream.origin.host) or getattr(upstream.signer, "region", "")
    quirks = replace(upstream.quirks, surcharges=_surcharges(region))
    base_path = upstream.base_path if path.startswith(upstream.base_path + "/model/") else ""
    if not base_path and (found := _PATH.match(path)):
        return Endpoint("openai" if found["dialect"] else "anthropic", found[0], path[found.end() :], quirks)
    return Endpoint("bedrock", base_path, path[len(base_path) :], quirks)


def _in_region(url: str) -> Callable[[Mapping[str, str]], str]:
    return lambda environ: url.format(region) if (region := region_in(environ)) else ""


BEDROCK = Provider(
    "bedrock",
    "bedrock",
    "",
    ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "ANTHROPIC_BEDROCK_BASE_URL"),
    {"AWS_BEARER_TOKEN_BEDROCK": BEARER},
    _QUIRKS,
    {
        f"bedrock-runtime{fips}.{_REGION}.{domain}": None
        for fips in ("", "-fips")
        for domain in ("amazonaws.com", "api.aws")
    },
    locate=_locate,
    make_signer=AwsSigner,
    url_from=_in_region("https://bedrock-runtime.{}.amazonaws.com"),
    client_picks_host=True,
)

AWS = (
    BEDROCK,
    BEDROCK._replace(
        name="mantle",
        api="anthropic",
        url_variables=("ANTHROPIC_BEDROCK_MANTLE_BASE_URL",),
        other_hosts={f"bedrock-mantle.{_REGION}.api.aws": None},
        url_from=_in_region("https://bedrock-mantle.{}.api.aws/anthropic"),
    ),
    Provider(
        "anthropic-aws",
        "anthropic",
        "",
        ("ANTHROPIC_AWS_BASE_URL",),
        {"ANTHROPIC_AWS_API_KEY": "x-api-key"},
        Quirks(price_list="anthropic"),
        {f"aws-external-anthropic.{_REGION}.api.aws": None},
        make_signer=AwsSigner,
        url_from=_in_region("https://aws-external-anthropic.{}.api.aws"),
        client_picks_host=True,
    ),
    Provider(
        "bedrock-agents",
        "bedrock",
        "",
        other_hosts={f"bedrock-agent-runtime.{_REGION}.amazonaws.com": None},
        free_paths=r"POST /knowledgebases/\w+/retrieve",
        unmeterable="Its agents call models out of our sight; retrieve from the knowledge base and use Converse",
    ),
)
