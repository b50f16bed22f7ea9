"""Requests of the size and structure that each agent sends by default, in our own words."""

import json
from collections.abc import Callable
from typing import NamedTuple

from spendgate.testing import filler

MARK = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    "gemini": ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY"),
}


def prose(kilobytes):
    return filler(kilobytes * 250)


def tools(kilobytes, schema_field, **fields):
    return [
        {"name": f"tool_{n}", "description": prose(2), schema_field: SCHEMA, **fields} for n in range(kilobytes // 2)
    ]


def messages_turns(task, turns):
    messages = [{"role": "user", "content": [{"type": "text", "text": task}]}]
    for n in range(turns):
        use = {"type": "tool_use", "id": f"use_{n}", "name": "tool_0", "input": {"command": f"cat {n}.txt"}}
        result = {"type": "tool_result", "tool_use_id": f"use_{n}", "content": prose(2)}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    messages[-1]["content"][-1] |= MARK
    return messages


def responses_turns(turns):
    items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Read the files"}]}]
    for n in range(turns):
        items += [
            {"type": "function_call", "call_id": f"call_{n}", "name": "tool_0", "arguments": '{"command": "ls"}'},
            {"type": "function_call_output", "call_id": f"call_{n}", "output": prose(2)},
        ]
    return items


def claude(turns, task="Read the files"):
    first, *rest = messages_turns(task, turns)
    return {
        "model": "claude-opus-5-6",
        "max_tokens": 128_000,
        "stream": True,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "medium"},
        "metadata": {"user_id": "somebody"},
        "system": [{"type": "text", "text": prose(size), **MARK} for size in (1, 9)],
        "tools": tools(40, "input_schema"),
        "messages": [first, {"role": "system", "content": "The folder is empty."}, *rest],
    }


def claude_title():
    messages = [{"role": "user", "content": "Name this session"}]
    return {"model": "claude-opus-5-6", "max_tokens": 128_000, "stream": True, "system": prose(4), "messages": messages}


def codex(turns):
    namespace = {"type": "namespace", "name": "functions", "tools": tools(28, "parameters", type="function")}
    namespace["tools"].append({"type": "custom", "name": "script", "description": "Runs a script."})
    return {
        "model": "gpt-6.3-astra",
        "stream": True,
        "store": False,
        "reasoning": {"effort": "low"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "one-session",
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [namespace]},
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": prose(20)}]},
            *responses_turns(turns),
        ],
    }


def gemini(turns):
    contents = [{"role": "user", "parts": [{"text": "Read the files"}]}]
    for _ in range(turns):
        contents += [
            {"role": "model", "parts": [{"functionCall": {"name": "tool_0", "args": {"command": "ls"}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "tool_0", "response": {"output": prose(2)}}}]},
        ]
    return {
        "systemInstruction": {"parts": [{"text": prose(27)}]},
        "tools": [{"functionDeclarations": tools(14, "parametersJsonSchema")}],
        "generationConfig": {"thinkingConfig": {"includeThoughts": True, "thinkingLevel": "HIGH"}},
        "contents": contents,
    }


def opencode(turns):
    return {
        "model": "gpt-5.6-terra",
        "stream": True,
        "store": False,
        "max_output_tokens": 32_000,
        "reasoning": {"effort": "medium", "mode": "pro"},
        "tools": tools(20, "parameters", type="function"),
        "input": [{"role": "developer", "content": prose(9)}, *responses_turns(turns)],
    }


def aider(turns, **fields):
    talk = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": prose(2)}]
    return {"stream": True, "messages": [{"role": "user", "content": prose(11)}, *talk * turns], **fields}


def mini(turns):
    request = {"model": "claude-sonnet-4-6", "max_tokens": 128_000, "tools": tools(2, "input_schema")}
    return request | {"messages": messages_turns(prose(1), turns)}


class Shape(NamedTuple):
    api: str
    path: str
    body: Callable[[int], dict]
    headers: dict[str, str]
    stops_at: int
    """The status at which this agent gives up without retrying."""
    label: str = ""


ANTHROPIC = {"anthropic-version": "2023-06-01"}
LITELLM = {**ANTHROPIC, "user-agent": "litellm/1.0"}
SHAPES = {
    "claude": Shape("anthropic", "/v1/messages?beta=true", claude, ANTHROPIC, 400),
    "codex": Shape(
        "openai",
        "/responses",
        codex,
        {"x-codex-turn-metadata": json.dumps({"request_kind": "compaction", "thread_source": "user"})},
        400,
        "compaction",
    ),
    "gemini": Shape("gemini", "/v1beta/models/gemini-3.1-pro-preview:streamGenerateContent?alt=sse", gemini, {}, 400),
    "opencode": Shape(
        "openai", "/responses", opencode, {"x-opencode-session-id": "ses_abcdefgh"}, 400, "session abcdefgh"
    ),
    "aider": Shape(
        "anthropic", "/v1/messages", lambda n: aider(n, model="claude-sonnet-4-5", max_tokens=64_000), LITELLM, 400
    ),
    "aider-openai": Shape("openai", "/chat/completions", lambda n: aider(n, model="gpt-4o"), {}, 403),
    "mini": Shape("anthropic", "/v1/messages", mini, LITELLM, 403),
}
