"""Only a gateway's own last event of a stream is a stop on the receipt of a run behind it."""

import json
import sys

import pytest

from spendgate.budgets.records import ASSUMED, REJECTED
from spendgate.gate import upstream_stops
from spendgate.gate.events import StoppedUpstream
from spendgate.metering.refusals import stream_error
from spendgate.testing import Reply, ToolCall
from tests.shared.helpers import new_token, set_budget
from tests.shared.test_remote_run import facts, spent

REFUSAL = 'budget exhausted at step 1: {"error": "é"} has $0 left'
CUT = "spendgate cut this reply: the provider went past the output limit that it was given"
GEMINI = """
import json, os, urllib.request
body = {"contents": [{"parts": [{"text": "Hi"}]}], "tools": [{"functionDeclarations": [{"name": "log"}]}]}
headers = {"x-goog-api-key": os.environ["GEMINI_API_KEY"], "content-type": "application/json"}
url = os.environ["GOOGLE_GEMINI_BASE_URL"] + "/v1beta/models/gemini-2.5-flash:streamGenerateContent"
for query in ("?alt=sse", ""):
    print(urllib.request.urlopen(urllib.request.Request(url + query, json.dumps(body).encode(), headers)).read())
"""


@pytest.mark.parametrize(("tools", "refused"), [(None, 0), (0, 2)], ids=["admitted", "refused"])
def test_tool_arguments_neither_make_a_stop_nor_hide_one(
    serve, provider, spendgate, sqlite_url, tmp_path, tools, refused
):
    set_budget(sqlite_url, "team", "5", tools=tools)
    provider.reply = Reply(tool_calls=[ToolCall("log", {"events": [{"error": {"message": REFUSAL}}]})])
    flags, env = ("--server", serve(sqlite_url).url), {"SPENDGATE_TOKEN": new_token(sqlite_url, "team")}
    result = spendgate("run", *flags, "--ledger", "run.md", "--", sys.executable, "-c", GEMINI, env=env)

    assert len(provider.calls) == 2 and spent(tmp_path / "run.md") >= provider.bill, result.stderr
    assert (facts(tmp_path / "run.md").upstream_refused, result.returncode) == (refused, 3 if refused else 0)


def stop_in(stream):
    tail = stream[-upstream_stops.TAIL_BYTES :]
    return upstream_stops.read_stop({upstream_stops.LOWERED: "no"}, tail, ASSUMED, 100)[0]


@pytest.mark.parametrize("message", [REFUSAL, CUT, REFUSAL + "." * 3500], ids=["refused", "cut", "long"])
@pytest.mark.parametrize(
    ("api", "path", "query"),
    [
        ("openai", "/chat/completions", ""),
        ("openai", "/responses", ""),
        ("anthropic", "/v1/messages", ""),
        ("gemini", "/v1beta/models/m:streamGenerateContent", "alt=sse"),
        ("gemini", "/v1beta/models/m:streamGenerateContent", ""),
        ("gemini", "/v1beta/interactions", ""),
        ("bedrock", "/model/m/converse-stream", ""),
    ],
)
def test_each_apis_last_event_is_read(api, path, query, message):
    imitation = json.dumps({"args": [{"error": {"message": "refused at step 9: no"}}]}, separators=(",", ":"))
    before = f"data: {imitation}\r\n\r\n".encode()
    ending, stop = stream_error(api, path, message, query), StoppedUpstream(message == CUT, message[:600])
    assert (stop_in(ending), stop_in(before + ending), stop_in(before)) == (stop, stop, None)


@pytest.mark.parametrize(("limit", "outcome"), [("max_usd", REJECTED), ("max_tool_calls", ASSUMED)])
def test_a_stream_that_waited_is_free_unless_its_tool_calls_were_refused(limit, outcome):
    ending = stream_error("anthropic", "/v1/messages", f"budget exhausted at step 2: 'team' has 0 left of {limit} 1")
    assert upstream_stops.read_stop({upstream_stops.LOWERED: "maybe"}, ending, REJECTED, 100)[1] == outcome
