"""The official SDKs with only a token, through `spendgate serve` with the operator's credentials."""

import itertools
import json
import sys
import time
from decimal import Decimal

import pytest

from tests.agents.ledgers import spent
from tests.clouds.accounts import AWS_KEYS, AZURE, FOUNDRY, GEMINI, PROGRAM, REGION, USUAL, google_login, issuer

CAP = Decimal("0.28")
URL = "http://127.0.0.1:8787"
ENTRA = {"IDENTITY_ENDPOINT": "http://127.0.0.1:9912/token", "IDENTITY_HEADER": "h"}  # A managed identity's.
CLIENTS = {
    "boto3": REGION
    | {
        "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": f"{URL}/bedrock",
        "AWS_ACCESS_KEY_ID": "TOKEN",
        "AWS_SECRET_ACCESS_KEY": "any",
    },
    "AnthropicBedrock": REGION | {"ANTHROPIC_BEDROCK_BASE_URL": f"{URL}/bedrock", "AWS_BEARER_TOKEN_BEDROCK": "TOKEN"},
    "AzureOpenAI": {"AZURE_OPENAI_ENDPOINT": f"{URL}/azure", "AZURE_OPENAI_API_KEY": "TOKEN"},
    "AnthropicFoundry": {"ANTHROPIC_FOUNDRY_BASE_URL": f"{URL}/foundry", "ANTHROPIC_FOUNDRY_API_KEY": "TOKEN"},
    "google-genai": {
        "GOOGLE_GENAI_USE_VERTEXAI": "true",
        "GOOGLE_API_KEY": "TOKEN",
        **dict.fromkeys(("GOOGLE_VERTEX_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), f"{URL}/vertex"),
    },
    "AnthropicVertex": {
        "ANTHROPIC_VERTEX_PROJECT_ID": "acme",
        "CLOUD_ML_REGION": "us-east5",
        "ANTHROPIC_VERTEX_BASE_URL": f"{URL}/vertex/v1",
        "VERTEX_ACCESS_TOKEN": "TOKEN",
    },
}


@pytest.fixture
def serve(network, spendgate, tmp_path, monkeypatch):
    """Starts the service, and gives a function that runs a client on a budget of its own: its output, and the spend."""
    monkeypatch.setenv("SPENDGATE_STORE", str(tmp_path / "store.db"))

    def start(env):
        service = network.start("spendgate", "serve", "--cloud", "bedrock", "--cloud", "vertex", env=env)
        assert "serving" in service.stderr.readline()
        return client

    def client(name):
        assert spendgate("budget", "set", name.lower(), "--max-usd", CAP).returncode == 0
        token = spendgate("token", "create", name.lower()).stdout.strip()
        env = {variable: value.replace("TOKEN", token) for variable, value in CLIENTS[name].items()}
        result = network.run(sys.executable, PROGRAM, name, env=env | {"HOME": str(tmp_path), "AWS_MAX_ATTEMPTS": "1"})
        rows = json.loads(spendgate("spend", name.lower(), "--by", "budget", "--format", "json").stdout)
        return result.stdout + result.stderr, sum(Decimal(row["usd"]) for row in rows)

    return start


@pytest.mark.timeout(300)
def test_each_sdk_stops_at_its_budget_and_short_lived_tokens_are_renewed(network, cloud, home, serve):
    numbers = itertools.count()

    def issue(valid):
        """Each token has expired as it is issued, and ends the one before it."""
        valid.clear()
        valid.add(token := f"access-token-{next(numbers)}")
        return 200, {"access_token": token, "expires_in": 0, "expires_on": int(time.time())}

    with (
        google_login(network, home, lambda: issue(cloud.clouds.google_tokens)),
        issuer(lambda: issue(cloud.clouds.entra_tokens)) as identity,
    ):
        network.serve(identity, port=9912, tls=False, address="127.0.0.1")
        client = serve(AWS_KEYS | AZURE | FOUNDRY | ENTRA | GEMINI)
        for name in CLIENTS:
            cloud.reset()
            output, spend = client(name)
            assert "budget exhausted" in output
            assert Decimal("0.25") < spend == cloud.bill <= CAP
            assert "sg-" not in str([request.headers for request in cloud.requests])
            if "Vertex" in name or name == "google-genai":
                assert all("/projects/acme/locations/us-east5/" in call.request.path for call in cloud.calls)
                assert len({call.request.headers["authorization"] for call in cloud.calls}) > 1


def test_a_credential_that_cannot_be_renewed_is_a_clear_error_and_costs_nothing(network, cloud, home, serve):
    with google_login(network, home, lambda: (400, {"error": "invalid_grant", "error_description": "a-secret"})):
        client = serve(REGION | GEMINI)
        for name, remedy in (("google-genai", "gcloud auth application-default login"), ("boto3", "aws sso login")):
            output, spend = client(name)
            assert "credentials are missing, expired or refused" in output
            assert (remedy in output, "a-secret" in output, spend, cloud.requests) == (True, False, 0, [])


def test_a_run_with_no_cloud_credential_spends_through_the_service(network, cloud, home, serve, spendgate, tmp_path):
    with google_login(network, home):
        serve(AWS_KEYS | USUAL["AzureOpenAI"] | GEMINI)
        spendgate("budget", "set", "team", "--max-usd", "5")
        token = spendgate("token", "create", "team").stdout.strip()
        own = {"SPENDGATE_TOKEN": token, "HOME": str(tmp_path), "SPENDGATE_STORE": None, "SPENDGATE_CONFIG": None}
        settings = {"boto3": REGION, "AzureOpenAI": {}, "google-genai": {"GOOGLE_GENAI_USE_VERTEXAI": "true"}}
        for name, env in settings.items():
            cloud.reset()
            flags = ("--server", URL, "--max-usd", CAP, "--ledger", f"{name}.md")
            result = network.run("spendgate", "run", *flags, "--", sys.executable, PROGRAM, name, env=own | env)
            assert "budget exhausted" in result.stdout, result.stdout + result.stderr
            assert Decimal("0.25") < spent(tmp_path / f"{name}.md") == cloud.bill <= CAP
