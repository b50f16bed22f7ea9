"""Writes small apps for the tests."""

import importlib
from textwrap import dedent

import spendgate

HEAD = "apiVersion: harnessweaver/v1\nkind: {kind}\nmetadata: {{ name: {name}{more} }}\n"
PRICED = "default: m, prices: { m: { input_per_mtok: 1, output_per_mtok: 5 } }"


class Project:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text).lstrip("\n"))
        importlib.invalidate_caches()
        return path

    def app(self, *sections):
        """The sections start at line 4."""
        return self.write("harness.yaml", HEAD.format(kind="Harness", name="app", more="") + _join(sections))

    def profile(self, file, *sections, version="1.0.0"):
        head = HEAD.format(kind="Profile", name="floor", more=f", version: {version}")
        return self.write(file, head + _join(sections))

    def tool(self, name, spec="", handler=None):
        head = HEAD.format(kind="Tool", name=name, more="")
        self.write(f"tools/{name}.yaml", head + f'spec: {{ handler: "{handler or f"actions:{name}"}", {spec} }}\n')

    def load(self, *sections, **options):
        return spendgate.load(self.app(*sections), **options)

    def spec(self, *sections, **options):
        return spendgate.load_spec(self.app(*sections), **options)


def _join(sections):
    return "".join(dedent(section).strip("\n") + "\n" for section in sections)


def scripted(replies="[Paris]", more=""):
    return f"models: {{ provider: scripted, {PRICED}, replies: {replies}, {more} }}"


def stop(result):
    """A stopped run in brief."""
    return result.status.value, result.error.details.get("code", result.error.code), result.error.message


def budget_notes(result):
    return [(event.hook, event.outcome) for event in result.trace if event.source == "harness.budget"]
