"""Reloading `serve`, its log, and what it shows of a tree of budgets."""

import json
import os
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pytest

from spendgate.errors import UsageError
from spendgate.gateway.service import call_log
from spendgate.gateway.service.setup import with_env_file
from spendgate.testing import Reply
from tests.shared.cluster import find_binaries, wait_until
from tests.shared.helpers import CHAT, connect, new_token, set_budget, spend, spent_and_held
from tests.shared.test_serve import samples


def reload(server):
    server.process.send_signal(signal.SIGHUP)
    return server.process.stderr.readline()


def test_a_reload_changes_keys_prices_and_providers_under_a_stream(serve, provider, sqlite_url, tmp_path):
    keys, config = tmp_path / "keys.env", tmp_path / "config.toml"
    keys.write_text(f"OPENAI_API_KEY={provider.keys['openai']}\n")
    config.write_text("")
    env = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "loses", "SPENDGATE_CONFIG": str(config)}
    server = serve(sqlite_url, "--env-file", keys, env=env)
    set_budget(sqlite_url, "team", "10")
    token, release = new_token(sqlite_url, "team"), threading.Event()
    provider.queue(Reply(tokens=50, wait_for=release))
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(server.chat, token, stream=True)
        wait_until(lambda: provider.calls)

        provider.keys["openai"] = "sk-the-new-key"
        keys.write_text("OPENAI_API_KEY=sk-the-new-key\n")
        config.write_text(
            f'[providers.corp]\nurl = "{provider.url}/v1"\nkey_env = "OPENAI_API_KEY"\n'
            "[providers.openai]\nprices = { gpt-4o = [0, 1000] }\n"
        )
        assert "reloaded; serving openai, corp" in reload(server)
        release.set()
        assert stream.result().text.endswith("data: [DONE]\n\n")
    before = provider.bill
    assert server.chat(token).status_code == 200
    wait_until(lambda: spent_and_held(sqlite_url, "team") == (before + Decimal("0.1"), 0))

    config.write_text("[providers.corp]\nurll = 1\n")
    assert "the old configuration stays" in (said := reload(server)) and "providers.corp.urll" in said
    config.write_text("")
    keys.write_text("\n\nsk-pasted-alone\n")
    assert "keys.env, line 3" in (said := reload(server)) and "sk-" not in said
    assert server.request("POST", "/corp/v1/chat/completions", token, json=CHAT).status_code == 200
    assert samples(server.get("/metrics"))["spendgate_reload_failed",] == 1


@pytest.mark.parametrize("text", [b"A=b c", b"\xef\xbb\xbfA=b c\r\n", b"# keys\n\nexport A = 'b c' # ours\n"])
def test_an_env_file_is_read_as_people_save_it(tmp_path, text):
    (path := tmp_path / "keys.env").write_bytes(text)
    assert with_env_file({"A": "old", "B": "kept"}, str(path)) == {"A": "b c", "B": "kept"}
    path.write_bytes(text.decode().encode("utf-16"))
    with pytest.raises(UsageError, match="not UTF-8"):
        with_env_file({}, str(path))


def test_the_operator_sees_a_dead_key(serve, provider, receiver, home, sqlite_url):
    receiver.configure(home)
    server = serve(sqlite_url)
    set_budget(sqlite_url, "team", "1")
    token, key = new_token(sqlite_url, "team"), provider.keys["openai"]
    provider.keys["openai"] = "another"
    assert all("not your token" in server.chat(token).text for _ in range(2))
    assert server.get("/health").json() == {"status": "degraded", "rejected_keys": ["openai"]}
    assert samples(server.get("/metrics"))["spendgate_key_rejected", "openai"] == 1

    provider.keys["openai"] = key
    assert server.chat(token).status_code == 200
    assert server.get("/health").json() == {"status": "ok"}
    assert server.stop()[1].count("openai rejects this gateway's key") == 1
    assert receiver.heard() == [("", "key_rejected")]


def test_each_call_is_one_json_line_without_a_prompt_or_key(serve, provider, cli, sqlite_url):
    server = serve(sqlite_url)
    set_budget(sqlite_url, "team", calls=2)
    token = cli("token", "create", "team", "--tag", 'who=a "b"', "--store", sqlite_url).out.strip()
    server.chat(token)
    server.chat(token, stream=True)
    server.chat(token)
    server.chat("sg-wrong")
    server.get("/health")
    server.stop()

    whole, streamed, refused, stranger = map(json.loads, (log := server.log()).splitlines())
    for line, call in zip((whole, streamed), provider.calls, strict=True):
        assert (line["status"], line["state"], Decimal(line["usd"])) == (200, "settled", call.cost)
        assert (line["budget"], line["provider"], line["tags"]) == ("team", "openai", {"who": 'a "b"'})
    assert (refused["status"], refused["limit"], refused["by"]) == (403, "max_model_calls", "team")
    assert (stranger["status"], "budget" in stranger) == (401, False)
    assert not any(secret in log for secret in ("sheep", token, "sg-wrong", provider.keys["openai"]))


def test_a_log_that_nobody_reads_drops_lines_and_holds_up_nothing(monkeypatch):
    monkeypatch.setattr(call_log, "MAX_UNWRITTEN", 5000)
    reader, writer = os.pipe()
    log = call_log.CallLog(writer)
    for _ in range(30_000):
        log.add(b"x" * 70 + b"\n")
    assert log.dropped > 10_000
    os.close(reader)
    log.close()
    os.close(writer)


def test_what_is_left_is_the_limit_that_binds_and_a_read_only_token_sees_the_tree(serve, provider, cli, url):
    server = serve(url)
    set_budget(url, "org", "1", per="month")
    set_budget(url, "rival", "1")
    for name in ("org/search", "org/search/ana", "org/ads"):
        set_budget(url, name, "10", parent=name.rpartition("/")[0])
    spend(connect(url), "org/ads", "1")
    token = new_token(url, "org/search")
    viewer = cli("token", "create", "org", "--read-only", "--store", url).out.strip()

    own = server.get("/balance", token).json()
    assert (own["cap"]["usd"], own["left"]["usd"], own["bound_by"]["usd"]["budget"]) == ("10.00", "0.00", "org")
    assert "descendants" not in own
    figures = samples(server.get("/metrics", token))
    assert figures["spendgate_budget_left_usd", "org/search"] == 0
    assert {key[1] for key in figures if "budget" in key[0]} == {"org/search"}

    tree = server.get("/balance", viewer).json()["descendants"]
    assert [(each["budget"], each["parent"], each["spent"]["usd"]) for each in tree] == [
        ("org/ads", "org", "1.00"),
        ("org/search", "org", "0.00"),
        ("org/search/ana", "org/search", "0.00"),
    ]
    figures = samples(server.get("/metrics", viewer))
    assert figures["spendgate_budget_spent_usd", "org/ads"] == 1 and "rival" not in repr(figures)
    assert [server.chat(viewer).status_code, server.get("/v1/models", viewer).status_code] == [401, 401]
    assert provider.requests == []


MANUAL = (Path(__file__).parents[2] / "docs" / "serve.md").read_text()


def test_the_manuals_backup_restores_spend_and_revives_a_revoked_token(serve, cli, postgres_url, tmp_path):
    def follow(program):
        words = re.search(rf"`({program} [^`]*)`", MANUAL)[1].replace("URL", postgres_url).split()
        subprocess.run([find_binaries() / program, *words[1:]], cwd=tmp_path, check=True)

    set_budget(postgres_url, "team", "1")
    token = new_token(postgres_url, "team")
    spend(connect(postgres_url), "team", "0.25")
    follow("pg_dump")
    spend(connect(postgres_url), "team", "0.25")
    cli("token", "revoke", token, "--store", postgres_url)
    follow("pg_restore")
    assert serve(postgres_url).get("/balance", token).json()["spent"]["usd"] == "0.25"


def test_the_manuals_unit_starts_the_gateway_and_its_alert_is_as_shown(serve, provider, receiver, sqlite_url, tmp_path):
    (tmp_path / "keys.env").write_text("".join(f"{name}={value}\n" for name, value in provider.env.items()))
    settings = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1].replace(
        "https://hooks.example/spend", receiver.url
    )
    (tmp_path / "config.toml").write_text(settings)
    flags = re.search(r"ExecStart=\S+ serve (.*)", MANUAL)[1].replace("/etc/spendgate", str(tmp_path)).split()
    server = serve(sqlite_url, *flags, env={"SPENDGATE_CONFIG": str(tmp_path / "config.toml")})
    set_budget(sqlite_url, "org", "100")
    spend(connect(sqlite_url), "org", "80.1975")
    provider.reply = Reply(tokens=100, input_tokens=600)
    server.chat(new_token(sqlite_url, "org"))
    receiver.heard(2)
    shown = json.loads(re.search(r"```json\n(.*?)```", MANUAL, re.DOTALL)[1])
    assert receiver.alerts[1] | {"id": ""} == shown | {"id": ""}
