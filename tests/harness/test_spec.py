"""Reading a spec: strictness, layers, locks and bounds."""

import json
import subprocess
import sys
from datetime import timedelta
from decimal import Decimal

import pytest

import spendgate
from spendgate.budgets.amounts import Limits
from spendgate.errors import BoundViolation, LockViolation, SpecError
from spendgate.harness.config import run_settings
from spendgate.harness.spec.versions import best_match
from tests.harness.project import scripted

BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
LADDER = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 100))


def test_every_problem_is_listed_with_its_path_file_and_line(project):
    with pytest.raises(SpecError) as raised:
        project.spec("budgets:\n  per_run:\n    max_usd: -1\n    max_token: 5\n    deadline: '5'")
    first, money, deadline, typo = str(raised.value).splitlines()
    assert first == "invalid spec:"
    assert money.startswith("  budgets.per_run.max_usd: it must be a dollar amount")
    assert money.endswith("(from harness.yaml:6)")
    assert deadline.endswith("(from harness.yaml:8)")
    assert typo == "  budgets.per_run.max_token: unknown key; did you mean max_tokens? (from harness.yaml:7)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("guardrails: {}", "does not implement HarnessWeaver's `guardrails`"),
        ("policy: {}", "`policy`"),
        ("tasks: { t: { guardrails: {} } }", "tasks.t.guardrails: spendgate does not implement"),
        ("extends: profile://agent", "brings guardrails"),
        ("budget: {}", "did you mean budgets?"),
        ("locks: [models]", "locks: unknown key"),
        ("budgets: { per_run: { max_usd: .inf } }", "dollar amount"),
        ("budgets: { per_run: { max_tokens: true } }", "whole number"),
        ("models: { prices: { m: { input_per_mtok: 1 } } }", "models.prices.m.output_per_mtok: this key is required"),
        ("tasks: {}\ntasks: {}", "harness.yaml:5: the key 'tasks' repeats line 4"),
        ("tasks: [", "is not valid YAML"),
        ("tasks:\n\tt: {}", "replace the tab with plain spaces"),
        ("tasks: !!python/object/apply:os.getcwd []", "is not supported"),
        ("tasks: &t { t: *t }", "names no finished anchor"),
        ("---\nkind: Harness", "second YAML document"),
        ("validation: { rules: [{ id: a }, { id: a }] }", "this id repeats"),
        ("tasks:\n  t:\n  \xa0\xa0budget:", "harness.yaml:6: this key is indented with a non-breaking space"),
        ("tasks: {}\n# \x1b[0m", "harness.yaml:5 holds the control character U+001B; remove it"),
        ("tasks: { t: { description: 'a } }\n\n\n", "end of stream, in a quoted scalar that starts at line 4"),
        ("tasks:\n  t:\n    description: Note: this", "put the value in quotes"),
        ('state: { path: "\\UFFFFFFFF" }', "harness.yaml is not valid YAML: a \\U escape"),
        ('state: { path: "\\ud83d" }', "harness.yaml:4: a \\u escape gives half of a character"),
        ("extends: base.yml", "as a path, there is no file"),
        pytest.param("extends: org://" + "f" * 300, "can't find profile", id="long-name"),
        pytest.param(BOMB, "more than 20,000 values", id="bomb"),
        pytest.param("a: " + "[" * 100_000, "deeper than 48", id="deep"),
        pytest.param(LADDER, "deeper than 48", id="deep-by-alias"),
        pytest.param("# " + "x" * 300_000, "larger than 256 KiB", id="huge"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(project, text, message):
    project.profile(".harness/profiles/floor.yaml")
    with pytest.raises(SpecError) as raised:
        project.spec(text)
    assert message in str(raised.value)


def test_a_section_whose_lines_are_all_commented_out_is_empty(project):
    spec = project.spec("budgets:\ntasks:\nmiddleware:\nvalidation:\n  rules:\n  # - when: 'true'").spec
    assert (spec.tasks, spec.middleware, spec.validation.rules) == ({}, [], [])


def test_scalars_follow_yaml_1_2(project):
    spec = project.spec(
        "models: { aliases: { a: no, b: 1:30, c: 2026-01-01 } }", "budgets: { per_run: { max_usd: 1e-3 } }"
    )
    assert spec.spec.models.aliases == {"a": "no", "b": "1:30", "c": "2026-01-01"}
    assert spec.run_budget(None).max_usd == Decimal("0.001")


def test_anchors_merge_keys_and_windows_files_read_as_a_clean_file_does(project):
    path = project.app(
        "tasks:\n  a: { budget: &b { max_usd: 1, deadline: 5 } }\n  b: { budget: { <<: *b, max_usd: 2 } }"
    )
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert spendgate.load_spec(path).run_budget("b") == Limits.parse(max_usd=2, deadline="5s")


def test_stray_spaces_above_a_block_of_text_are_named(project):
    path = project.app("tasks:\n  t:\n    description: |")
    path.write_text(path.read_text() + "    \n      text\n")
    with pytest.raises(SpecError, match=r"harness.yaml:8: .* a line of only spaces; remove that line"):
        spendgate.load_spec(path)


def test_a_spec_written_as_json_keeps_its_emoji(project):
    head = {"apiVersion": "harnessweaver/v1", "kind": "Harness", "metadata": {"name": "app"}}
    path = project.write("harness.yaml", json.dumps(head | {"models": {"aliases": {"🚀": "fast 🚀"}}}))
    assert spendgate.load_spec(path).spec.models.aliases == {"🚀": "fast 🚀"}


def test_the_tightest_of_spec_task_and_caller_applies(project):
    spec = project.spec(
        "budgets: { per_run: { max_usd: 0.5, max_tokens: 100 } }",
        "tasks: { t: { budget: { max_usd: 2, max_tokens: 50, overridable: [max_usd, deadline] } } }",
    )
    assert spec.run_budget("t") == Limits.parse("0.5", 50)
    assert spec.run_budget("t", {"max_usd": 0.5, "deadline": "1s"}) == Limits.parse("0.5", 50, deadline=1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"max_usd": 0.6}, "a run may only lower tasks.t.budget.max_usd (R10)"),
        ({"max_usd": None}, "a run may only lower tasks.t.budget.max_usd (R10)"),
        ({"max_usd": -1}, "invalid budget override: 1 error(s)"),
        ({"max_usd": float("nan")}, "invalid budget override: 1 error(s)"),
        ({"max_tokens": 1}, "tasks.t.budget.max_tokens can't be overridden per run; overridable: ['max_usd']"),
    ],
)
def test_a_caller_can_only_lower_what_is_overridable(project, override, message):
    spec = project.spec(
        "budgets: { per_run: { max_usd: 0.5 } }", "tasks: { t: { budget: { overridable: [max_usd] } } }"
    )
    with pytest.raises(BoundViolation) as raised:
        spec.run_budget("t", override)
    assert str(raised.value) == message


def test_an_overlay_applies_by_argument_or_variable_and_must_exist(project, monkeypatch):
    path = project.app("budgets: { per_run: { max_usd: 1, max_tokens: 9 } }")
    project.write("harness.ci.yaml", "budgets: { per_run: { max_usd: 0.1, max_tokens: null } }")
    monkeypatch.setenv("HARNESSWEAVER_ENV", "ci")
    assert spendgate.load_spec(path).run_budget(None) == Limits.parse("0.1")
    assert spendgate.load_spec(path).origin("budgets.per_run.max_usd") == "harness.ci.yaml"
    assert spendgate.load_spec(path, env="").run_budget(None) == Limits.parse(1, 9)
    with pytest.raises(SpecError, match=r"harness.cj.yaml, which does not exist.*harness.ci.yaml"):
        spendgate.load_spec(path, env="cj")


def test_org_profiles_come_from_the_first_folder_that_has_them_at_the_highest_matching_version(project, monkeypatch):
    for version in ("1.2.0", "1.10.0", "2.0.0"):
        project.profile(f"org/floor@{version}.yaml", version=version)
    project.profile(".harness/profiles/floor.yaml", version="1.99.0")
    assert project.spec("extends: org://floor@^1").layers == ("org://floor@1.99.0", "harness.yaml")
    monkeypatch.setenv("HARNESSWEAVER_PROFILE_PATH", str(project.folder / "org"))
    assert project.spec("extends: org://floor@^1").layers == ("org://floor@1.10.0", "harness.yaml")
    with pytest.raises(SpecError, match=r"can't find profile 'org://floor@\^3'; see HARNESSWEAVER_PROFILE_PATH"):
        project.spec("extends: org://floor@^3")


@pytest.mark.parametrize(
    ("wanted", "expected"),
    {
        "": "2.1.0",
        "1": "1.5.0",
        "1.x": "1.5.0",
        "~1.4": "1.4.7",
        "^0.2": "0.2.9",
        ">=1.0,<2": "1.5.0",
        ">1.5": "2.1.0",
        "<=1.4": "1.4.7",
        "0.1 - 1.4": "1.4.7",
        "^9 || ~0.3": "0.3.0",
        "3.0.0-rc.1": "3.0.0-rc.1",
        "3": None,
    }.items(),
)
def test_ranges_follow_npm(wanted, expected):
    versions = ["0.2.9", "0.3.0", "1.4.7", "1.5.0", "2.1.0", "3.0.0-rc.1"]
    assert best_match({version: version for version in versions}, wanted) == expected


@pytest.mark.parametrize(
    ("wanted", "message"), [("^3", "profiles has only 1.2.0"), ("latest", "extends: 'latest' is not a version range")]
)
def test_a_range_that_finds_no_profile_says_why_and_where(project, wanted, message):
    project.profile(".harness/profiles/floor.yaml", version="1.2.0")
    with pytest.raises(SpecError, match=rf"{message}.*\(from harness.yaml:4\)"):
        project.spec(f"extends: org://floor@{wanted}")


def test_platform_profiles_come_before_the_apps_own_and_a_cycle_is_an_error(project):
    project.profile("org/floor.yaml")
    project.profile("team.yaml")
    spec = project.spec("extends: [team.yaml, org://floor]", profile_dirs=["org"])
    assert spec.layers == ("org://floor@1.0.0", "team.yaml", "harness.yaml")
    project.profile("a.yaml", "extends: b.yaml")
    project.profile("b.yaml", "extends: a.yaml")
    with pytest.raises(SpecError, match=r"cycle: a.yaml -> b.yaml -> a.yaml"):
        project.spec("extends: a.yaml")


def test_rules_merge_by_id_and_none_can_be_removed(project):
    project.profile(
        "p.yaml", "validation: { rules: [{ id: a, when: 'true', message: x }, { when: 'true', message: y }] }"
    )
    spec = project.spec(
        "extends: p.yaml", "validation: { rules: [{ when: 'true', message: z }, { id: a, message: w }] }"
    )
    assert [(r.id, r.message) for r in spec.spec.validation.rules] == [("a", "w"), ("rule#1", "y"), ("rule#2", "z")]
    with pytest.raises(SpecError, match="can add to but not clear or replace; give a list, or remove the key"):
        project.spec("extends: p.yaml", "validation: { rules: null }")


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ("models: { prices: { gpt-4.1: { input_per_mtok: 0 } } }", "models.prices.gpt-4.1.input_per_mtok"),
        ("validation: { rules: [{ id: a, when: 'false' }] }", "validation.rules[a].when"),
        ("tasks: { t: { budget: { max_tokens: 1 } } }", "tasks.t.budget.max_tokens"),
    ],
)
def test_a_lock_bars_any_change_but_a_repeat(project, change, path):
    prices = "models: { prices: { gpt-4.1: { input_per_mtok: 1, output_per_mtok: 2 } } }"
    rules = "validation: { rules: [{ id: a, when: 'true', message: x }] }"
    project.profile("p.yaml", prices, rules, "locks: [models.prices.gpt-4.1, 'validation.rules[a]', tasks.*.budget]")
    project.spec("extends: p.yaml", prices, rules)
    with pytest.raises(LockViolation, match=r"is locked by p.yaml \(lock '.*'\); it can't be changed \(R1\)") as raised:
        project.spec("extends: p.yaml", change)
    assert raised.value.details["path"] == path


@pytest.mark.parametrize(
    ("section", "message"),
    [
        (
            "budgets: { per_run: { max_usd: 4 } }",
            "max_usd = 4 (set by harness.yaml:5) is above the maximum 3 that p.yaml",
        ),
        ("budgets: { per_run: { max_usd: $4 } }", "above the maximum 3"),
        ("budgets: { per_run: { max_usd: null } }", "max_usd = null"),
        ("tasks: { t: { budget: { max_usd: 3.5 } } }", "tasks.t.budget.max_usd = 3.5"),
        ("tasks: { t: { budget: { deadline: 1 } } }", "= 1s (set by harness.yaml:5) is below the minimum 2s"),
        ("budgets: { per_run: { max_tokens: 1001 } }", "above the maximum 1000"),
        ("budgets: { per_run: { max_tokens: null } }", "above the maximum 1000"),
    ],
)
def test_bounds_and_a_baselines_own_limits_fail_instead_of_clamping(project, section, message):
    project.profile(
        "p.yaml",
        "budgets: { per_run: { max_usd: 0.75, max_tokens: 1000 } }",
        "bounds: { budgets.per_run.max_usd: { max: 3 }, tasks.*.budget.deadline: { min: 2s, max: 10m } }",
    )
    assert project.spec("extends: p.yaml", "budgets: { per_run: { max_usd: 3 } }").run_budget(None).max_usd == 3
    with pytest.raises(BoundViolation) as raised:
        project.spec("extends: p.yaml", section)
    assert message in str(raised.value)


def test_an_apps_own_profile_cannot_lift_the_baselines_ceiling(project):
    project.profile("org/floor.yaml", "budgets: { per_run: { max_usd: 1 } }")
    project.profile(
        "mine.yaml", "budgets: { per_run: { max_usd: 9 } }", "bounds: { budgets.per_run.max_usd: {max: 9} }"
    )
    with pytest.raises(BoundViolation, match="above the maximum 1 that org://floor"):
        project.spec("extends: [mine.yaml, org://floor]", profile_dirs=["org"])


def test_a_max_bound_on_an_unset_limit_is_that_limit_and_a_min_binds_the_caller(project):
    project.profile(
        "p.yaml", "bounds: { budgets.per_run.max_usd: {min: 1, max: 3}, tasks.*.budget.deadline: {max: 1m} }"
    )
    spec = project.spec("extends: p.yaml", "tasks: { t: { budget: { overridable: [max_usd] } } }")
    assert spec.run_budget("t") == Limits(Decimal(3), deadline=timedelta(minutes=1))
    with pytest.raises(BoundViolation, match=r"set by the caller\) is below the minimum 1"):
        spec.run_budget("t", {"max_usd": 0.5})


@pytest.mark.parametrize(
    "guard",
    [
        "locks: [model.prices]",
        "bounds: { budgets.per_run.max_cost: { max: 1 } }",
        "bounds: { tasks.*.budgets.max_usd: { max: 1 } }",
        "bounds: { budgets.per_run: { max: 1 } }",
        "bounds: { budgets.per_run.max_usd: { min: 2, max: 1 } }",
        "bounds: { budgets.per_run.max_usd: { max: 1m } }",
        "bounds: { budgets.per_run.max_usd: {} }",
    ],
)
def test_a_guard_that_would_guard_nothing_is_an_error(project, guard):
    project.profile("p.yaml", guard)
    with pytest.raises(SpecError, match=r"p\.yaml:4"):
        project.spec("extends: p.yaml")


def test_run_takes_limits_and_prices_without_importing_the_app(project):
    path = project.app(
        "models: { aliases: { quick: m }, prices: { m: { input_per_mtok: 1, output_per_mtok: 2 } } }",
        "budgets: { per_run: { max_usd: 2 } }",
        "tasks: { t: { input: 'no.such:Type' } }",
    )
    limits, prices, *_ = run_settings(path)
    assert limits == Limits.parse(2)
    assert {name: price.output for name, price in prices.items()} == {"m": 2, "quick": 2}


def test_validate_exits_0_1_or_2(project, spendgate):
    project.write("sub/shapes.py", "from pydantic import BaseModel\nclass Out(BaseModel): n: int")
    project.app(scripted(), "tasks: { t: { output: 'shapes:Out' } }").rename("sub/harness.yaml")
    done = spendgate("spec", "validate", "sub/harness.yaml")
    assert (done.returncode, done.stdout) == (0, "ok: app is valid\nlayers: harness.yaml\ntasks: t\n")
    assert spendgate("spec", "validate").returncode == 2
    project.app(scripted(), "tasks: { t: { prompt: gone } }")
    failed = spendgate("spec", "validate", "--format", "json")
    assert failed.returncode == 1
    assert "no prompt 'gone'" in json.loads(failed.stdout)["error"]["message"]


def test_explain_names_the_layer_behind_each_limit_and_shows_no_header(project, spendgate):
    project.profile(
        "p.yaml", "budgets: { per_run: { max_usd: 1 } }", "bounds: { budgets.per_run.deadline: { max: 1m } }"
    )
    project.app(
        "extends: p.yaml",
        "tasks: { t: { budget: { max_usd: 2, max_tokens: 5, overridable: [max_tokens] } } }",
        "models: { default_headers: { x-key: hunter2 } }",
    )
    shown = spendgate("spec", "explain").stdout
    assert (
        "task t\n"
        "  max_usd          1        budgets.per_run.max_usd in p.yaml:4\n"
        "  max_tokens       5        tasks.t.budget.max_tokens in harness.yaml:5; a caller may lower it\n"
        "  deadline         1m       the bound budgets.per_run.deadline in p.yaml:5\n"
    ) in shown
    assert "hunter2" not in shown


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("models: { provider: openai.chat, hold_stream: true }", "does not implement HarnessWeaver's `hold_stream`"),
        ("models: { provider: anthropic.messages, stream_max_tokens: 9 }", "implement HarnessWeaver's `stream_max_"),
        (scripted(more="repeat_lst: false"), "did you mean repeat_last"),
        ("approvals: { handler: 'desk:ask' }", "only with `use: callback`"),
        ("state: { path: runs.db }", "only with `use: sqlite`"),
        ("tools: { manifests: tools/*.yaml }", "undeclared reference to 'labels'"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused_by_name(project, section, message):
    project.tool("pay", """approval: { when: "'pii' in labels" }""", handler="builtins:print")
    with pytest.raises(SpecError, match=message):
        project.load(section)


def test_without_cel_only_expressions_are_missing(project):
    project.tool("pay", "approval: {}", handler="builtins:print")
    sections = scripted("[{ tool_calls: [{ name: pay }] }]"), "tools: { manifests: tools/*.yaml }"
    project.app(*sections, "tasks: { t: { tools: [pay] } }")
    project.write("harness.rules.yaml", "validation: { rules: [{ when: 'true', message: m }] }")
    program = """if True:
        import sys; sys.modules["cel_expr_python"] = None
        import spendgate, spendgate.cli
        print(spendgate.load().run_sync("t", "x").status)
        sys.exit(spendgate.cli.main(["spec", "validate", "--env", "rules"]))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "awaiting_approval\n")
    assert "needs the package cel-expr-python" in done.stderr
    assert "(from harness.rules.yaml:1)" in done.stderr
