"""The direct runner: types, prompts, rules, repairs and tools."""

import pytest

import spendgate
from spendgate.errors import NotFound, SpecError
from tests.harness.project import scripted, stop

SHAPES = """
    from pydantic import BaseModel
    class Order(BaseModel):
        item: str
        count: int = 1
    class Total(BaseModel):
        count: int
        price: float
    """
SPY = """
    import spendgate
    requests = []
    @spendgate.middleware(hooks=["model.before"], fail_mode="closed")
    async def requests_seen(event, envelope):
        requests.append([(message.role, message.content) for message in event.request.messages])
    plugin = spendgate.Plugin("spy", middleware=[requests_seen])
    """
SPIED = "plugins: { local: [spy] }\nmiddleware: [{ use: spy.requests_seen }]"
TYPED = "tasks: { t: { input: 'shapes:Order', output: 'shapes:Total' } }"
TOOLS = "tools: { manifests: tools/*.yaml }"


@pytest.fixture
def requests(project):
    project.write("shapes.py", SHAPES)
    project.write("spy.py", SPY)
    return __import__("spy").requests


async def test_a_scripted_call_is_counted_and_priced_exactly(project):
    project.write("prompts/city.md", "Name the city.")
    result = await project.load(scripted(), "tasks: { t: { prompt: city } }").run("t", "Eiffel Tower")
    assert (result.ok, result.output, result.usage, result.cost_usd) == (True, "Paris", spendgate.Usage(7, 2), 0.000017)


async def test_an_unknown_task_raises(project):
    with pytest.raises(NotFound, match=r"the tasks are \['t'\]"):
        await project.load(scripted(), "tasks: { t: {} }").run("u")


async def test_the_prompt_is_filled_from_the_validated_input(project, requests):
    project.write("prompts/p@1.2.0.md", "old")
    project.write("prompts/p@1.10.0.md", "{count} of {item} {{literal}}")
    harness = project.load(scripted(), SPIED, "tasks: { t: { prompt: p@^1, input: 'shapes:Order' } }")
    await harness.run("t", {"item": "thé {count}"})
    assert requests == [[("system", "1 of thé {count} {literal}"), ("user", '{"item": "thé {count}", "count": 1}')]]


@pytest.mark.parametrize("text", ["{itme}", '{"a": 1}', "{}", "{item", "{item.__class__}", "{item:{width}}"])
def test_a_bad_placeholder_fails_the_load(project, requests, text):
    project.write("prompts/p.md", f"first line\n{text}")
    with pytest.raises(SpecError, match=r"p\.md:\d: .* literal braces"):
        project.load(scripted(), "tasks: { t: { prompt: p, input: 'shapes:Order' } }")


@pytest.mark.parametrize("given", [{"count": "secret"}, object(), None])
async def test_invalid_input_fails_without_a_call(project, requests, given):
    result = await project.load(scripted(), SPIED, TYPED).run("t", given)
    assert (result.status, result.error.code, requests) == ("failed", "validation_failed", [])
    assert "secret" not in result.error.message


async def test_a_repair_resends_the_conversation_with_the_problem(project, requests):
    script = scripted("[{ output: { count: 2 } }, { output: { count: 2, price: 1.5 } }]")
    result = await project.load(script, SPIED, TYPED).run("t", {"item": "tea"})
    assert result.output == {"count": 2, "price": 1.5}
    assert requests[1][1:] == [
        ("assistant", '{"count": 2}'),
        (
            "user",
            "Your previous answer was not accepted: price: Field required. "
            "Reply again with a corrected answer in the required format.",
        ),
    ]


@pytest.mark.parametrize("wrap", [r"```json\n%s\n```", r"Here:\n```\n%s\n```\nDone.", "```json %s```"])
async def test_a_fenced_answer_needs_no_repair(project, requests, wrap):
    script = scripted('["%s"]' % (wrap % r"{\"count\": 1, \"price\": 2}"))
    result = await project.load(script, SPIED, TYPED).run("t", {"item": "tea"})
    assert (result.output, len(requests)) == ({"count": 1, "price": 2}, 1)


@pytest.mark.parametrize(("on_failure", "status"), [("block", "blocked"), ("escalate", "escalated")])
async def test_with_no_repair_left_there_is_no_output(project, requests, on_failure, status):
    harness = project.load(scripted(), SPIED, TYPED, f"validation: {{ max_repairs: 2, on_failure: {on_failure} }}")
    result = await harness.run("t", {"item": "tea"})
    message = "the output is still invalid after 2 repair(s): the answer is not valid JSON"
    assert (stop(result), result.output, len(requests)) == ((status, "validation_failed", message), None, 3)


@pytest.mark.parametrize(
    ("when", "problem"),
    [
        ("output.count * output.price > 2", "wrong"),
        ("size(input.item) > 3.5 || task.name != 't'", None),
        ("output.count == 'two'", None),
        ("output.missing > 1", "wrong (the rule couldn't be checked)"),
        ("output.count", "wrong (the rule couldn't be checked)"),
    ],
)
async def test_a_rule_that_holds_or_cannot_be_checked_rejects_the_output(project, requests, when, problem):
    rules = f'validation: {{ max_repairs: 0, rules: [{{ when: "{when}", message: wrong }}] }}'
    result = await project.load(scripted("[{ output: { count: 2, price: 1.5 } }]"), TYPED, rules).run(
        "t", {"item": "thé"}
    )
    assert (result.error and result.error.message.partition("repair(s): ")[2]) == problem


async def test_text_after_a_nul_cannot_slip_past_a_rule(project):
    rules = "validation: { rules: [{ when: \"output.contains('secret')\", message: leak }] }"
    result = await project.load(scripted(r'["fine\0 secret"]'), "tasks: { t: {} }", rules).run("t", "")
    assert result.status == "blocked"


@pytest.mark.parametrize("when", ["outptu.a > 1", "1 +", "nope(output)", "1 + 1", "(" * 99 + "true" + ")" * 99])
def test_a_bad_rule_fails_the_load(project, when):
    with pytest.raises(SpecError, match=r"validation.rules\[r\].when: .* \(from harness.yaml:4\)"):
        project.load(f"validation: {{ rules: [{{ id: r, when: '{when}', message: m }}] }}")


@pytest.mark.parametrize(
    ("replies", "more", "message"),
    [
        ("[42]", "", r"replies\[0\]: a reply is text or a mapping; put it in quotes"),
        ("[a]", "rules: [{ matches: '(a', reply: b }]", "not a regular expression: missing \\), unterminated"),
        ("[a]", "rules: [{ matches: 'a{99999999999}', reply: b }]", "not a regular expression: the repetition"),
    ],
)
def test_a_bad_script_fails_the_load_with_its_cause(project, replies, more, message):
    with pytest.raises(SpecError, match=message):
        project.load(scripted(replies, more))


async def test_a_script_tries_rules_first_and_can_run_out(project):
    script = scripted("[one]", "repeat_last: false, rules: [{ matches: '^hi', times: 1, reply: hello }]")
    harness = project.load(script, "tasks: { t: {} }")
    results = [await harness.run("t", "hi") for _ in range(3)]
    assert [result.output for result in results] == ["hello", "one", None]
    assert (results[2].error.type, results[2].error.retryable, results[2].cost_usd) == ("ProviderError", True, 0)


async def test_tool_results_errors_and_time_outs_go_back_to_the_model(project, requests):
    project.write(
        "actions.py",
        """
        import threading
        def add(a, b, idempotency_key): return {"sum": a + b, "keyed": idempotency_key.startswith("run_")}
        async def fail(): raise KeyError("secret")
        def hang(): threading.Event().wait()
        def flood(): return "é" * 1000
        """,
    )
    for name in ("add", "fail", "hang", "flood"):
        project.tool(name, "timeout: 20ms" if name == "hang" else "")
    calls = "[{ name: add, arguments: { a: 1, b: 2 } }, { name: fail }, { name: hang }, { name: flood }]"
    harness = project.load(
        scripted(f"[{{ tool_calls: {calls} }}, done]"),
        SPIED,
        "tools: { manifests: tools/*.yaml, max_output_bytes: 33 }",
        "tasks: { t: { tools: [add, fail, hang, flood] } }",
    )
    assert (await harness.run("t", "go")).output == "done"
    assert [content for role, content in requests[1] if role == "tool"] == [
        '{"sum": 3, "keyed": true}',
        '{"error": "KeyError"}',
        '{"error": "TimeoutError"}',
        "é" * 10 + " [truncated]",
    ]


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("{ name: nope }", "tool_unknown"),
        ("{ name: hidden }", "tool_not_offered"),
        ("{ name: off }", "tool_disabled"),
        ("{ name: strict, arguments: { n: secret } }", "schema_invalid"),
        ("{ name: strict, arguments: { n: 1 } }", "max_steps"),
    ],
)
async def test_what_blocks_the_tool_loop(project, call, code):
    ran = []
    project.tool("hidden")
    project.tool("off", "enabled: false")
    project.tool("strict", "input_schema: { type: object, properties: { n: { type: integer } } }")
    harness = project.load(
        scripted(f"[{{ tool_calls: [{call}] }}]"),
        TOOLS,
        "tasks: { t: { tools: [off, strict], runner: { use: direct, max_steps: 3 } } }",
        tools=dict.fromkeys(("hidden", "off", "strict"), lambda n: ran.append(n)),
    )
    result = await harness.run("t", "go")
    assert stop(result)[:2] == ("blocked", code)
    assert "secret" not in result.error.message
    assert ran == ([1, 1, 1] if code == "max_steps" else [])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("transport: http", "spec.transport: it should be 'native'"),
        ("rate_limit: {}", "does not implement HarnessWeaver's `rate_limit`"),
        ("input_schema: { type: thing }", "spec.input_schema.type"),
        ("approval: { when: 'arg.n > 1' }", "undeclared reference to 'arg"),
    ],
)
def test_a_bad_manifest_fails_the_load(project, spec, message):
    project.tool("a", spec, handler="os:getcwd")
    with pytest.raises(SpecError, match=r"tools/a\.yaml:4") as raised:
        project.load(TOOLS)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (["tasks: { t: {} }"], "needs models.provider"),
        (["models: { provider: openai }"], "no provider 'openai'; known: scripted, openai.chat"),
        (["models: { provider: scripted }"], "needs `replies` or `rules`"),
        (["models: { provider: openai.chat, base_uri: x }"], "did you mean base_url?"),
        (["models: { provider: openai.chat }", "tasks: { t: {} }"], "name a model"),
        ([scripted(), "tasks: { t: { tools: [a] } }"], "no tool 'a'"),
        ([scripted(), "tasks: { t: { input: 'gone:Type' } }"], "can't import gone:Type"),
        ([scripted(), "tasks: { t: { input: 'os:sep' } }"], "is not a type"),
        ([scripted(), "tasks: { t: { runner: workflow } }"], "no runner 'workflow'"),
    ],
)
def test_what_a_spec_names_must_exist(project, sections, message):
    with pytest.raises(SpecError) as raised:
        project.load(*sections)
    assert message in str(raised.value)
