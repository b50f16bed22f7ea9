"""Which errors of a provider show that it rejects the gateway's key."""

import json

from tests.shared.helpers import new_token, set_budget
from tests.shared.scripted_host import scripted_host

NO_CREDIT = (
    "Your credit balance is too low to access the Anthropic API. "
    "Please go to Plans & Billing to upgrade or purchase credits."
)
BAD_GOOGLE_KEY = {"error": {"code": 400, "details": [{"@type": "google.rpc.ErrorInfo", "reason": "API_KEY_INVALID"}]}}
SUCCESS = b'{"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}'
REJECTIONS = [
    {"error": {"code": "insufficient_quota"}},
    {"type": "error", "error": {"type": "invalid_request_error", "message": NO_CREDIT}},
    BAD_GOOGLE_KEY,
    [BAD_GOOGLE_KEY],
]


def health_after(serve, store, error_for, fields_of_calls):
    """After each call to a provider that answers 400 with `error_for(request)`, and then what the operator was told."""

    def answer(method, path, headers, body):
        request = json.loads(body)
        return (400, json.dumps(error_for(request)).encode()) if request.get("user") != "good" else (200, SUCCESS)

    set_budget(store, "team", "1")
    token, states = new_token(store, "team"), []
    with scripted_host(answer) as url:
        server = serve(store, env={"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "made-up"})
        for fields in fields_of_calls:
            assert server.chat(token, user="good").status_code == 200
            assert server.chat(token, **fields).status_code == 400
            states.append(server.get("/health").json()["status"])
        return states, server.stop()[1]


def test_an_error_that_repeats_the_request_is_no_rejection(serve, sqlite_url):
    def echo(request):
        message = f"{NO_CREDIT}: Extra inputs are not permitted" if NO_CREDIT in request else "Invalid request"
        return {"error": {"message": message, "details": [{"type": "extra_forbidden", "input": request}]}}

    calls = [*({"metadata": {"x": error}} for error in REJECTIONS), {NO_CREDIT: 1}]
    states, told = health_after(serve, sqlite_url, echo, calls)
    assert states == ["ok"] * len(calls) and "rejects" not in told


def test_each_providers_own_error_is_one(serve, sqlite_url):
    calls = [{"seed": number} for number in range(len(REJECTIONS))]
    states, told = health_after(serve, sqlite_url, lambda request: REJECTIONS[request["seed"]], calls)
    assert states == ["degraded"] * len(calls) and "rejects this gateway's key" in told
