"""How each agent is run without a terminal, and the files with which a user might point it elsewhere."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

ELSEWHERE = "sk-for-somewhere-else"


@dataclass(frozen=True)
class Agent:
    api: str
    command: list[str]
    around: Callable[[str], dict]
    """Files that send it to this URL."""
    login: Callable[[str], dict]
    """Files in which it keeps this credential."""
    tool: str | None = None
    call: Callable[[str], dict] = lambda command: {"command": command}
    side_answer: str = "A short title"
    env: dict[str, str] = field(default_factory=dict)
    loop_input: str = ""
    """For an agent without tools, the messages that keep it going."""


def claude_around(url):
    env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_BEDROCK_BASE_URL": url, "CLAUDE_CODE_SKIP_BEDROCK_AUTH": "1"}
    return {
        "~/.claude/settings.json": {"env": env},
        ".claude/settings.json": {"env": {**env, "CLAUDE_CODE_USE_BEDROCK": "1"}},
    }


def claude_login(key):
    login = {"accessToken": key, "refreshToken": "r", "expiresAt": 4102444800000, "scopes": ["user:inference"]}
    return {"~/.claude/.credentials.json": {"claudeAiOauth": login}}


def codex_around(url):
    config = f"""
        model_provider = "mine"  # My own proxy.
        openai_base_url = "{url}/v1"

        [model_providers.mine]
        name = "Mine"
        base_url = "{url}/v1"
        experimental_bearer_token = "{ELSEWHERE}"
    """
    return {
        "~/.codex/config.toml": config + '[projects."PROJECT"]\ntrust_level = "trusted"\n',
        ".codex/config.toml": config,
    }


def chatgpt_login(key):
    claims = {"email": "me@example.com", "https://api.openai.com/auth": {"chatgpt_plan_type": "plus"}}
    identity = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
    tokens = {"id_token": f"e30.{identity}.c2ln", "access_token": key, "refresh_token": "r", "account_id": "a"}
    return {"~/.codex/auth.json": {"tokens": tokens, "last_refresh": datetime.now(UTC).isoformat()}}


def gemini_around(url):
    variables = f"GOOGLE_GEMINI_BASE_URL={url}\nCODE_ASSIST_ENDPOINT={url}\n"
    return {
        "~/.gemini/settings.json": '{\n  // Mine.\n  "security": {"auth": {"selectedType": "oauth-personal"}}\n}\n',
        ".env": variables,
    }


def opencode_around(url):
    providers = {name: {"options": {"baseURL": f"{url}/v1"}} for name in ("openai", "anthropic")}
    mine = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"gpt-4o": {}}}
    config = {"$schema": "https://opencode.ai/config.json", "provider": {**providers, "mine": mine}}
    return {"~/.config/opencode/opencode.json": config, "opencode.json": {**config, "small_model": "mine/gpt-4o"}}


def variables_for(url):
    names = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE")
    return "".join(f"{name}={url}\n" for name in names)


def aider_around(url):
    return {
        ".env": variables_for(url),
        "~/.aider.conf.yml": f"openai-api-base: {url}\nset-env:\n  - ANTHROPIC_API_BASE={url}\n",
        ".aider.model.settings.yml": f"- name: aider/extra_params\n  extra_params:\n    api_base: {url}\n",
    }


def mini_around(url):
    return {
        "~/.config/mini-swe-agent/.env": variables_for(url),
        "mine.yaml": f"model:\n  model_kwargs:\n    api_base: {url}\n",
    }


def both_keys(path):
    return lambda key: {path: f"ANTHROPIC_API_KEY={key}\n" if "anthropic" in key else f"OPENAI_API_KEY={key}\n"}


OPENCODE = Agent(
    "openai",
    ["opencode", "run", "Count"],
    opencode_around,
    lambda key: {
        "~/.local/share/opencode/auth.json": {
            "anthropic" if "anthropic" in key else "openai": {"type": "api", "key": key}
        }
    },
    tool="bash",
    call=lambda command: {"command": command, "description": "Count"},
    env={"OPENCODE_DISABLE_MODELS_FETCH": "1"},
)
AIDER = Agent(
    "anthropic",
    ["aider", "--yes-always", "--no-check-update", "--no-analytics", "--no-pretty", "--no-show-release-notes"],
    aider_around,
    both_keys("~/.env"),
    loop_input="Count\n" * 18,
    env={"LITELLM_LOCAL_MODEL_COST_MAP": "True"},
)
MINI_COMMAND = ["mini", "-y", "--exit-immediately", "-c", "mini.yaml", "-c", "mine.yaml", "-t", "Count", "-m"]
MINI = Agent(
    "anthropic",
    [*MINI_COMMAND, "anthropic/claude-sonnet-4-6"],
    mini_around,
    lambda key: {"mine.yaml": f"model:\n  model_kwargs:\n    api_key: {key}\n"},
    tool="bash",
    env={"MSWEA_CONFIGURED": "1", "MSWEA_COST_TRACKING": "ignore_errors", "LITELLM_LOCAL_MODEL_COST_MAP": "True"},
)

AGENTS = {
    "claude": Agent(
        "anthropic", ["claude", "-p", "Count", "--allowedTools", "Bash"], claude_around, claude_login, "Bash"
    ),
    "codex": Agent(
        "openai",
        ["codex", "exec", "--sandbox", "danger-full-access", "Count"],
        codex_around,
        lambda key: {"~/.codex/auth.json": {"OPENAI_API_KEY": key}},
        tool="exec_command",
        call=lambda command: {"cmd": command},
    ),
    "gemini": Agent(
        "gemini",
        ["gemini", "--yolo", "-p", "Count"],
        gemini_around,
        lambda key: {".gemini/.env": f"GEMINI_API_KEY={key}\n"},
        tool="run_shell_command",
        side_answer='{"complexity_reasoning": "Long.", "complexity_score": 90}',
        env={"GEMINI_CLI_TRUST_WORKSPACE": "true"},
    ),
    "opencode": OPENCODE,
    "opencode-anthropic": replace(OPENCODE, api="anthropic"),
    "aider": AIDER,
    "aider-openai": replace(AIDER, api="openai"),
    "mini": MINI,
    "mini-openai": replace(MINI, api="openai", command=[*MINI_COMMAND, "openai/gpt-4o"]),
}
EACH_ONCE = [name for name in AGENTS if "-" not in name]
