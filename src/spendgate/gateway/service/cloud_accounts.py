"""Which of the machine's cloud accounts `serve` offers to the holders of tokens."""

from collections.abc import Collection, Mapping

from spendgate.errors import UsageError
from spendgate.providers.builtin import BY_NAME
from spendgate.providers.clouds.oauth import GoogleSigner
from spendgate.providers.config import Config, read_config
from spendgate.providers.discovery import Discovered
from spendgate.providers.upstreams import Upstreams

# Each cloud that takes its address from a variable which is set for other purposes too, often by the platform itself.
CLOUD_VARIABLES = {
    "bedrock": "AWS_REGION",
    "mantle": "AWS_REGION",
    "anthropic-aws": "AWS_REGION",
    "vertex": "GOOGLE_CLOUD_PROJECT",
}


def upstreams_with_clouds(environ: Mapping[str, str], clouds: Collection[str]) -> Upstreams:
    """A cloud in `CLOUD_VARIABLES` has an address only if it is in `clouds`, or has a key or URL of its own."""
    upstreams = Upstreams(environ, _config(environ, clouds), Discovered(), uses_logins=True)
    for name in clouds:
        if not upstreams[name].is_set_up:
            raise UsageError(f"--cloud {name} has no address; set {CLOUD_VARIABLES[name]}")
    for upstream in upstreams.values():
        if isinstance(upstream.signer, GoogleSigner):
            upstream.signer.base_url = upstream.base_url
    return upstreams


def _config(environ: Mapping[str, str], clouds: Collection[str]) -> Config:
    config = read_config(environ)
    providers = dict(config.providers)
    for name in CLOUD_VARIABLES:
        provider = providers.get(name, BY_NAME[name])
        own_keys = provider.key_variables.keys() - BY_NAME["gemini"].key_variables.keys()
        if name not in clouds and not any(environ.get(variable, "").strip() for variable in own_keys):
            providers[name] = provider._replace(url_from=None)
    return config._replace(providers=providers)
