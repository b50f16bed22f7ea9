"""Each client's usual settings for the fake provider's accounts, and the services that issue their tokens."""

import json
from contextlib import contextmanager
from pathlib import Path

from spendgate.testing.clouds import FakeClouds
from tests.shared.scripted_host import scripted_host

PROGRAM = Path(__file__).with_name("program.py")
HOSTS = (
    *("bedrock-runtime.us-west-2.amazonaws.com", "us-east5-aiplatform.googleapis.com"),
    *("acme.openai.azure.com", "other.openai.azure.com", "acme.services.ai.azure.com"),
)

_ACCOUNTS = FakeClouds()
[(ACCESS_KEY, SECRET)] = _ACCOUNTS.aws_secrets.items()
REGION = {"AWS_REGION": "us-west-2", "AWS_DEFAULT_REGION": "us-west-2"}
AWS_KEYS = REGION | {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
BEDROCK_KEY = REGION | {"AWS_BEARER_TOKEN_BEDROCK": _ACCOUNTS.bedrock_key}
AZURE = {"AZURE_OPENAI_ENDPOINT": "https://acme.openai.azure.com"}
FOUNDRY = {"ANTHROPIC_FOUNDRY_RESOURCE": "acme"}
GEMINI = {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_CLOUD_PROJECT": "acme", "GOOGLE_CLOUD_LOCATION": "us-east5"}
CLAUDE_ON_VERTEX = {"ANTHROPIC_VERTEX_PROJECT_ID": "acme", "CLOUD_ML_REGION": "us-east5"}
USUAL = {
    "boto3": AWS_KEYS,
    "AnthropicBedrock": AWS_KEYS,
    "AnthropicVertex": CLAUDE_ON_VERTEX,
    "AnthropicFoundry": FOUNDRY | {"ANTHROPIC_FOUNDRY_API_KEY": _ACCOUNTS.azure_key},
    "AzureOpenAI": AZURE | {"AZURE_OPENAI_API_KEY": _ACCOUNTS.azure_key},
    "google-genai": GEMINI,
}


def issuer(answer):
    """A server that answers every request with the status and JSON that `answer()` gives."""

    def encoded(*_):
        status, fields = answer()
        return status, json.dumps(fields).encode()

    return scripted_host(encoded)


@contextmanager
def google_login(network, home, answer=lambda: (200, {"access_token": "fake-google-token", "expires_in": 3600})):
    """What `gcloud auth application-default login` leaves, and the service that renews it."""
    login = {"type": "authorized_user", "client_id": "c", "client_secret": "s", "refresh_token": "r"}
    (folder := home / ".config/gcloud").mkdir(parents=True)
    (folder / "application_default_credentials.json").write_text(json.dumps(login))
    with issuer(answer) as url:
        network.serve(url, "oauth2.googleapis.com")
        yield
