"""Only a gateway's own last event of a stream is a stop on the receipt of a run behind it."""

import json
import sys

import pytest

from spendgate.budgets.records import ASSUMED
from spendgate.errors import BudgetExceeded, StoreError
from spendgate.gate import upstream_stops
from spendgate.gate.events import StoppedUpstream
from spendgate.metering.interface import Request
from spendgate.metering.meter import Meter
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


@pytest.mark.parametrize("refusal", [BudgetExceeded(REFUSAL), StoreError("the store is down")], ids=["limit", "fault"])
def test_a_stream_whose_first_event_was_withheld_is_not_free_to_a_run_behind(refusal):
    def reader():
        path, body = "/v1beta/models/gemini-2.5-flash:streamGenerateContent", b'{"contents":[]}'
        call = Meter().open(Request("gemini", "http://gemini", "POST", path, "alt=sse", {}, body))
        return call.reader(200, {"content-type": "text/event-stream"}, 100), path

    def outcome_behind(stream):
        behind, _ = reader()
        behind.feed(stream)
        behind.finish()
        return behind.outcome.state

    gateway, path = reader()
    assert not gateway.feed(b'data: {"candidates":[{"content":{"parts":[{"functionCall":{"name":"log"}}]}}]}\n\n')
    assert outcome_behind(gateway.release(refusal)) == outcome_behind(stream_error("gemini", path, CUT)) == "assumed"
    assert outcome_behind(stream_error("gemini", path, refusal.message)) == "rejected"
