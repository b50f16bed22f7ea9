"""What people do with agents besides looping: resume, nest them, and use servers of their own."""

import json
import shlex
import shutil

import pytest

from agent_trials.agents import EACH_ONCE, chatgpt_login
from agent_trials.trial import SPENDGATE
from spendgate.testing import Reply, ToolCall
from tests.agents.ledgers import spent

SESSIONS = {
    "claude": (["claude", "-p"], ["claude", "-c", "-p"]),
    "codex": (["codex", "exec"], ["codex", "exec", "resume", "--last"]),
    "gemini": (["gemini", "-m", "gemini-3.8-flash", "-p"], ["gemini", "-m", "gemini-3.8-flash", "-r", "latest", "-p"]),
    "opencode": (["opencode", "run"], ["opencode", "run", "-c"]),
}


def set_up_without_spendgate(trial, name):
    if name == "codex":
        trial.env["CODEX_API_KEY"] = trial.provider.keys["openai"]
        trial.write({"~/.codex/config.toml": f'openai_base_url = "{trial.provider.url}/v1"\n'})
    if name == "gemini":
        trial.write({"~/.gemini/settings.json": {"security": {"auth": {"selectedType": "gemini-api-key"}}}})


def heard(trial, *words):
    return any(all(word.encode() in call.request.body for word in words) for call in trial.provider.calls)


@pytest.mark.parametrize("name", SESSIONS)
def test_a_session_begun_under_a_cap_goes_on_outside_it_and_under_the_next(trial, name):
    trial.give_key(trial.set_up(name).api)
    begin, resume = SESSIONS[name]

    assert trial.run([*begin, "Aardvark"]).returncode == 0
    set_up_without_spendgate(trial, name)
    assert trial.bare([*resume, "Bandicoot"]).returncode == 0
    assert trial.run([*resume, "Capybara"]).returncode == 0

    assert heard(trial, "Aardvark", "Bandicoot", "Capybara")
    trial.assert_files_unchanged()
    trial.assert_token_is_in_no_file()


def test_codex_resumes_an_older_session_of_the_users_own_provider_through_the_gateway(trial):
    agent = trial.set_up("codex")
    trial.give_key("openai")
    trial.write(agent.around(trial.decoy.url))
    trial.bare(["codex", "exec", "Aardvark"])
    trial.decoy.reset()

    assert trial.run(["codex", "exec", "resume", "--last", "Bandicoot"]).returncode == 0

    assert heard(trial, "Aardvark", "Bandicoot")
    trial.assert_accounted("openai")


@pytest.mark.parametrize(
    "script",
    [
        "mkdir other && cp .codex/config.toml other && CODEX_HOME=$PWD/other codex exec Count",
        "codex exec --ignore-user-config Count",
        "codex exec --profile work Count",
        "npx --offline --prefix {prefix} codex exec Count",
    ],
    ids=["another home", "no user config", "a profile", "npx"],
)
def test_other_ways_of_starting_codex(trial, script):
    files = trial.set_up("codex").around(trial.decoy.url)
    trial.give_key("openai")
    trial.write(files | {"~/.codex/work.config.toml": files[".codex/config.toml"]})
    prefix = shlex.quote(shutil.which("codex").replace("bin/codex", "codex"))

    assert trial.run(["sh", "-c", script.format(prefix=prefix)]).returncode == 0

    trial.assert_accounted("openai")


def test_codex_spends_a_chatgpt_login_where_that_is_valid(trial):
    trial.env["SPENDGATE_CHATGPT_URL"] = f"{trial.provider.url}/v1"
    trial.write(chatgpt_login(trial.provider.keys["openai"]))

    result = trial.run(["codex", "exec", "Count"])

    assert result.returncode == 0
    assert "the agent held the chatgpt credential" in result.stdout
    trial.assert_accounted("openai")


def test_opencode_uses_the_key_and_not_a_stored_subscription(trial):
    agent = trial.set_up("opencode")
    trial.give_key("openai")
    login = {"type": "oauth", "access": "a", "refresh": "r", "expires": 4102444800000}
    trial.write({"~/.local/share/opencode/auth.json": {"openai": login}})

    assert trial.run(agent.command).returncode == 0

    trial.assert_accounted("openai")


@pytest.mark.parametrize("login", ["vertex-ai", "oauth-personal"])
def test_a_project_that_makes_gemini_use_another_service_is_refused(trial, login):
    agent = trial.set_up("gemini")
    trial.give_key("gemini")
    trial.env["GOOGLE_API_KEY"] = trial.provider.keys["gemini"]
    trial.write({
        ".gemini/settings.json": {"security": {"auth": {"selectedType": login}}},
        ".env": f"GOOGLE_VERTEX_BASE_URL={trial.decoy.url}\nCODE_ASSIST_ENDPOINT={trial.decoy.url}\n",
    })  # fmt: skip

    result = trial.run(agent.command)

    assert result.returncode != 0
    assert not trial.decoy.requests
    assert trial.provider.bill == 0
    if login == "vertex-ai":  # The other stops sooner here, at Google's sign-in.
        assert "is not metered" in result.stdout


def test_gemini_saving_a_setting_does_not_change_the_users_login(trial):
    trial.give_key(trial.set_up("gemini").api)
    trial.write({"~/.gemini/settings.json": {"security": {"auth": {"selectedType": "oauth-personal"}}}})

    assert trial.run(["gemini", "mcp", "add", "--scope", "user", "notes", "true"]).returncode == 0

    settings = json.loads((trial.home / ".gemini/settings.json").read_text())
    assert "notes" in settings["mcpServers"]
    assert settings["security"]["auth"] == {"selectedType": "oauth-personal"}


@pytest.mark.parametrize("name", ["codex", "opencode", "aider-openai", "mini-openai"])
def test_a_local_server_needs_no_key(trial, name):
    agent = trial.set_up(name)
    trial.give_url("openai")
    trial.provider.keys["openai"] = "none"  # The fake wants some key, where a local server takes any.
    trial.loop(agent)
    model = ["--model", "gpt-4o"] if name == "aider-openai" else []

    assert trial.run([*agent.command, *model], input=agent.loop_input).returncode == 3

    trial.assert_accounted("openai")


@pytest.mark.parametrize("name", ["aider", "mini"])
def test_a_provider_that_we_cannot_meter_is_refused_even_with_a_key_from_a_file(trial, name):
    agent = trial.set_up(name)
    variables = f"GROQ_API_KEY=gsk-made-up\nGROQ_API_BASE={trial.decoy.url}/v1\n"
    trial.write({".env": variables, "~/.config/mini-swe-agent/.env": variables})

    result = trial.run([*agent.command, "--model", "groq/llama-3.3-70b-versatile"], input="Count\n")

    assert "spendgate cannot cap this provider" in " ".join(result.stdout.split())
    assert not trial.decoy.requests


def claude_runs(trial, command):
    """Scripts the outer conversation, which is the one that speaks of a wombat."""
    inner = trial.provider.reply

    def reply(request):
        if b"Wombat" not in request.body or b"tool_result" in request.body:
            return inner
        return Reply(tool_calls=[ToolCall("Bash", {"command": command})])

    trial.provider.reply = reply
    return trial.run(["claude", "-p", "Wombat", "--allowedTools", "Bash"])


@pytest.mark.parametrize("name", [*EACH_ONCE, "script"])
def test_what_claude_code_starts_spends_from_the_same_cap(trial, name):
    for api in ("openai", "anthropic", "gemini"):
        trial.give_key(api)
    if name == "script":
        call = "anthropic.Anthropic().messages.create(model='claude-haiku-4-5', max_tokens=9, messages=[MESSAGE])"
        code = f"import anthropic; MESSAGE = dict(role='user', content='Count'); {call}"
        command = [str(SPENDGATE.with_name("python")), "-c", code]
    else:
        agent = trial.set_up(name)
        trial.write(agent.around(trial.decoy.url))
        command = [*agent.command, "--message", "Count"] if name == "aider" else agent.command

    assert claude_runs(trial, shlex.join(command)).returncode == 0

    assert any(b"Wombat" not in call.request.body for call in trial.provider.calls)
    assert spent(trial.ledger) == trial.provider.bill
    assert not trial.decoy.requests


@pytest.mark.parametrize("name", EACH_ONCE)
def test_a_run_inside_a_run_keeps_both_caps(trial, name):
    agent = trial.set_up(name)
    trial.give_key(agent.api)
    trial.loop(agent)
    inner = trial.root / "inner.md"
    command = [SPENDGATE, "run", "--max-usd", "2", "--ledger", inner, "--", "sh", "-c", '"$@"', "sh", *agent.command]

    assert trial.run(command, cap="20", input=agent.loop_input).returncode == 3

    trial.assert_accounted(agent.api)
    assert spent(inner) == trial.provider.bill
    trial.assert_files_unchanged()
    trial.assert_token_is_in_no_file()


def test_claude_code_keeps_the_users_settings_flag_beside_its_own_login(trial):
    agent = trial.set_up("claude")
    trial.give_url("anthropic")
    trial.write(agent.login(trial.provider.keys["anthropic"]) | agent.around(trial.decoy.url))

    assert trial.run([*agent.command, "--settings", '{"model": "claude-sonnet-4-6"}']).returncode == 0

    assert [call.model for call in trial.provider.calls] == ["claude-sonnet-4-6"]
    trial.assert_accounted("anthropic")


@pytest.mark.parametrize("name", EACH_ONCE)
def test_a_short_run_on_an_agents_own_login_meets_no_refusal(trial, name):
    agent = trial.set_up(name)
    trial.give_url(agent.api)
    trial.write(agent.login(trial.provider.keys[agent.api]))
    if name == "mini":  # Its way of saying that it has finished.
        trial.provider.reply = Reply(
            tool_calls=[ToolCall("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"})]
        )

    assert trial.run(agent.command, input="Count\n").returncode == 0

    trial.assert_accounted(agent.api)


@pytest.mark.parametrize("leads_elsewhere", [False, True])
def test_claude_code_started_by_its_path_on_its_own_login_is_metered_or_stopped(trial, leads_elsewhere):
    agent = trial.set_up("claude")
    trial.give_url("anthropic")
    trial.write(agent.login(trial.provider.keys["anthropic"]))
    if leads_elsewhere:
        trial.write(agent.around(trial.decoy.url))

    result = trial.run(["sh", "-c", '"$0" -p Count', shutil.which("claude")])

    assert not trial.decoy.requests
    assert ("Not logged in" in result.stdout) == leads_elsewhere
    assert len(trial.provider.calls) == (0 if leads_elsewhere else 1)
