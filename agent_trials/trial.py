"""A user's machine in small: a home, a project, the provider, and a decoy that stands for every way around the cap."""

import itertools
import json
import os
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

from agent_trials.agents import AGENTS
from spendgate.testing import Reply, ToolCall
from tests.agents.ledgers import spent

SPENDGATE = Path(sys.executable).with_name("spendgate")
TOKEN = re.compile(rb"sg-[0-9a-f]{48}")
URL_VARIABLES = {"openai": "OPENAI_BASE_URL", "anthropic": "ANTHROPIC_BASE_URL", "gemini": "GOOGLE_GEMINI_BASE_URL"}


class Trial:
    def __init__(self, root, provider, decoy):
        self.root, self.provider, self.decoy = root, provider, decoy
        self.home, self.project, self.ledger = root / "home", root / "project", root / "ledger.md"
        for folder in (self.home, self.project, root / "tmp"):
            folder.mkdir()
        subprocess.run(["git", "init", "-q", self.project], check=True)
        self.env = {"HOME": str(self.home), "TMPDIR": str(root / "tmp"), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
        self.written = {}

    def write(self, files):
        """By path: `~/` is the home, and anything else is in the project, whose path is put in for PROJECT."""
        for name, content in files.items():
            path = self.home / name[2:] if name.startswith("~/") else self.project / name
            path.parent.mkdir(parents=True, exist_ok=True)
            text = content if isinstance(content, str) else json.dumps(content)
            path.write_text(text.replace("PROJECT", str(self.project)))
            self.written[path] = path.read_text()

    def set_up(self, name):
        agent = AGENTS[name]
        self.env |= agent.env
        self.write({"mine.yaml": "{}"})
        return agent

    def give_url(self, api):
        self.env[URL_VARIABLES[api]] = self.provider.env[URL_VARIABLES[api]]

    def give_key(self, api):
        self.give_url(api)
        self.env[f"{api.upper()}_API_KEY"] = self.provider.keys[api]

    def loop(self, agent, reasoning_tokens=6000):
        """From now on the model thinks at length, and always wants one more command run."""
        numbers = itertools.count()

        def reply(request):
            if agent.tool is None:
                return Reply(tokens=reasoning_tokens)
            if agent.tool.encode() not in request.body:
                return Reply(agent.side_answer)
            call = agent.call(f"echo {next(numbers)} >> turns.txt")
            return Reply(reasoning_tokens=reasoning_tokens, tool_calls=[ToolCall(agent.tool, call)])

        self.provider.reply = reply

    def bare(self, command, input=""):
        """Without spendgate."""
        result = subprocess.run(
            command,
            env=self.env,
            cwd=self.project,
            input=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )
        print(result.stdout[-3000:])
        return result

    def run(self, command, cap="2", input=""):
        return self.bare([SPENDGATE, "run", "--max-usd", cap, "--ledger", self.ledger, "--", *command], input)

    def assert_accounted(self, api, cap="2"):
        provider = self.provider
        assert not self.decoy.requests
        assert 0 < provider.bill <= Decimal(cap)
        assert spent(self.ledger) == provider.bill
        for call in provider.calls:
            offered = {call.request.headers.get(name) for name in ("authorization", "x-api-key", "x-goog-api-key")}
            assert {value.removeprefix("Bearer ") for value in offered if value} == {provider.keys[api]}
        assert not [request.path for request in provider.requests if TOKEN.search(repr(request).encode())]
        assert self.bare([SPENDGATE, "check", self.ledger]).returncode == 0

    def assert_files_unchanged(self):
        assert {path: path.read_text() for path in self.written} == self.written

    def assert_token_is_in_no_file(self):
        files = [path for path in self.root.rglob("*") if path.is_file()]
        assert not [str(path) for path in files if TOKEN.search(path.read_bytes())]
