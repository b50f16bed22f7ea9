"""What a token reaches of the cloud accounts that the machine of `spendgate serve` is logged in to."""

import json
import sys

import pytest

from tests.clouds.accounts import AWS_KEYS, BEDROCK_KEY, GEMINI, google_login
from tests.shared.cluster import wait_until
from tests.shared.helpers import new_token, set_budget, spent_and_held

CALLER = """
import json, sys, urllib.error, urllib.request
for path, body in json.loads(sys.argv[2]):
    headers = {"authorization": "Bearer " + sys.argv[1], "content-type": "application/json"}
    try:
        request = urllib.request.Request("http://127.0.0.1:8787" + path, json.dumps(body).encode(), headers)
        print(urllib.request.urlopen(request).status)
    except urllib.error.HTTPError as error:
        print(error.code, error.read())
"""
CONTENTS = {"contents": [{"parts": [{"text": "Hi"}]}]}
CLAUDE = {"anthropic_version": "vertex-2023-10-16", "max_tokens": 100, "messages": [{"role": "user", "content": "Hi"}]}
CONVERSE = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}], "inferenceConfig": {"maxTokens": 100}}
FLASH = "publishers/google/models/gemini-3.8-flash"
OTHER = "/vertex/v1/projects/other/locations/us-east5"
BEDROCK_CALL = ("/bedrock/model/us.anthropic.claude-sonnet-4-5-20250929-v1:0/converse", CONVERSE)
VERTEX_CALL = (f"/vertex/v1/{FLASH}:generateContent", CONTENTS)


@pytest.fixture
def store(tmp_path):
    set_budget(path := str(tmp_path / "store.db"), "team", "5")
    return path


@pytest.fixture
def through_serve(network, cloud, home, store):
    """Starts the service and makes these calls with a token. Gives its first line, and each status and error."""

    def run(env, flags, *calls):
        with google_login(network, home):
            greeting = network.start("spendgate", "serve", "--store", store, *flags, env=env).stderr.readline()
            assert "serving" in greeting, greeting
            result = network.run(sys.executable, "-c", CALLER, new_token(store, "team"), json.dumps(calls))
        return greeting, result.stdout.splitlines()

    return run


def test_a_token_reaches_only_the_operators_project(through_serve, cloud, store):
    _, answers = through_serve(
        GEMINI,
        ["--cloud", "vertex"],
        VERTEX_CALL,
        (f"{OTHER}/{FLASH}:streamGenerateContent?%24userProject=other&alt=sse", CONTENTS),
        (f"{OTHER}/{FLASH}:countTokens", CONTENTS),
        (f"{OTHER.replace('other', 'other.com:x')}/publishers/anthropic/models/claude-sonnet-4-6:rawPredict", CLAUDE),
    )
    assert answers == ["200"] * 4 and len(cloud.calls) == 3
    assert all("/projects/acme/locations/us-east5/" in request.path for request in cloud.requests)
    assert [request.query for request in cloud.requests if request.query] == ["alt=sse"]
    wait_until(lambda: spent_and_held(store, "team") == (cloud.bill, 0))


@pytest.mark.parametrize("key", [{}, {"GOOGLE_API_KEY": "fake-vertex-key"}], ids=["a login", "a key"])
def test_where_the_operator_names_no_project_a_token_can_name_none(through_serve, cloud, store, key):
    env = {name: value for name, value in GEMINI.items() if name != "GOOGLE_CLOUD_PROJECT"} | key
    _, (named, unnamed) = through_serve(
        env, ["--cloud", "vertex"], (f"{OTHER}/{FLASH}:generateContent", CONTENTS), VERTEX_CALL
    )
    assert named.startswith("502") and "GOOGLE_CLOUD_PROJECT" in named and (unnamed == "200") == bool(key)
    assert not any("/projects/" in request.path for request in cloud.requests)
    wait_until(lambda: not spent_and_held(store, "team")[1])
    spent, _ = spent_and_held(store, "team")
    assert spent >= cloud.bill and bool(spent) == bool(key)


def test_a_project_in_the_operators_own_address_stays(through_serve, network, cloud):
    network.serve(cloud.url, "claude.googleapis.com")
    path = "/v1alpha/projects/named/locations/global/workspaces/w/invoke"
    env = GEMINI | {"ANTHROPIC_GOOGLE_CLOUD_BASE_URL": f"https://claude.googleapis.com{path}"}
    through_serve(env, [], ("/anthropic-google/v1/messages", CLAUDE | {"model": "claude-sonnet-4-6"}))
    assert [request.path for request in cloud.requests] == [f"{path}/v1/messages"]


def test_a_region_or_project_alone_offers_no_cloud(through_serve, cloud):
    env = AWS_KEYS | GEMINI | {"GOOGLE_API_KEY": "for-the-gemini-api"}
    greeting, answers = through_serve(env, [], BEDROCK_CALL, VERTEX_CALL)
    assert "serving gemini at" in greeting
    assert ([answer[:3] for answer in answers], cloud.requests) == (["403", "403"], [])


@pytest.mark.parametrize(
    ("env", "flags", "offered"), [(AWS_KEYS, ["--cloud", "bedrock"], "bedrock"), (BEDROCK_KEY, [], "bedrock, mantle")]
)
def test_a_cloud_is_offered_by_name_or_for_a_key_of_its_own(through_serve, cloud, env, flags, offered):
    greeting, answers = through_serve(env | GEMINI, flags, BEDROCK_CALL)
    assert f"serving {offered} at" in greeting and answers == ["200"] and cloud.bill > 0


@pytest.mark.parametrize(
    ("env", "flags", "remedy"),
    [(AWS_KEYS, [], "--cloud"), ({}, ["--cloud", "bedrock"], "AWS_REGION"), ({}, ["--cloud", "vertex"], "_PROJECT")],
)
def test_a_service_without_its_cloud_does_not_start(network, store, env, flags, remedy):
    result = network.run("spendgate", "serve", "--store", store, *flags, env=env, timeout=30)
    assert (result.returncode, remedy in result.stderr) == (2, True), result.stderr
