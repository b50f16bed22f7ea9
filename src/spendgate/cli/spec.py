"""`spendgate spec validate` and `spendgate spec explain`."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from spendgate.cli._parser import Parser
from spendgate.errors import SpecError, UsageError


def main(argv: list[str]) -> int:
    parser = Parser(
        "spendgate spec",
        "validate: load a harness.yaml with everything that it names.\n"
        "explain:  show each task's effective limits, and the layer that set each value.",
        "spendgate spec validate\nspendgate spec explain --env offline --path budgets",
    )
    parser.add_argument("action", choices=("validate", "explain"))
    parser.add_argument("spec", nargs="?", default="harness.yaml", metavar="SPEC", help="default: harness.yaml")
    parser.add_argument("-e", "--env", help="the overlay to apply (default: $HARNESSWEAVER_ENV)")
    parser.add_argument("--profile-dir", action="append", default=[], metavar="DIR", help="a folder of org:// profiles")
    parser.add_argument("--path", metavar="PREFIX", help="explain only the values below this dotted path")
    parser.add_argument("--format", choices=("text", "json"), default="text")
    args = parser.parse_intermixed_args(argv)
    if not Path(args.spec).is_file():
        raise UsageError(f"there is no file {args.spec}; give the path of a harness.yaml")
    try:
        report, lines = _validate(args) if args.action == "validate" else _explain(args)
    except SpecError as error:
        if args.format == "json":
            print(json.dumps({"ok": False, "error": vars(error.to_info())}, indent=2))
        else:
            print(f"spendgate: {error}", file=sys.stderr)
        return 1
    print(json.dumps({"ok": True} | report, indent=2) if args.format == "json" else "\n".join(lines))
    return 0


def _validate(args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    from spendgate.harness.api import load

    sys.path.insert(0, str(Path(args.spec).absolute().parent))
    harness = load(args.spec, env=args.env, profile_dirs=args.profile_dir)
    layers, tasks = list(harness.spec.layers), list(harness.tasks)
    lines = [f"ok: {harness.name} is valid", f"layers: {', '.join(layers)}", f"tasks: {', '.join(tasks) or 'none'}"]
    return {"name": harness.name, "layers": layers, "tasks": tasks}, lines


def _explain(args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    from spendgate.harness.spec.effective import load_spec

    report = load_spec(args.spec, env=args.env, profile_dirs=args.profile_dir).describe(args.path or "")
    values = [_value_line(value) for value in report["values"]]
    if args.path:
        return report, values or [f"no layer sets anything below {args.path}"]
    lines = [f"{report['name']}: {', '.join(report['layers'])}", "", "every run", *_limit_lines(report["per_run"], [])]
    for name, task in report["tasks"].items():
        lines += ["", f"task {name}", *_limit_lines(task["limits"], task["overridable"])]
    return report, [*lines, "", "values", *(f"  {line}" for line in values)]


def _limit_lines(limits: dict[str, Any], overridable: list[str]) -> list[str]:
    return [
        f"  {name:16} {limit['value']:8} {limit['from']}{'; a caller may lower it' if name in overridable else ''}"
        for name, limit in limits.items()
    ] or ["  no limits"]


def _value_line(value: dict[str, Any]) -> str:
    notes = [value["from"], *(f"locked by {layer}" for layer in value["locked_by"])]
    for bound in value["bounds"]:
        notes.append(
            ", ".join(f"{end} {bound[end]}" for end in ("min", "max") if end in bound) + f" in {bound['from']}"
        )
    return f"{value['path']} = {json.dumps(value['value'], ensure_ascii=False)}  ({'; '.join(notes)})"
