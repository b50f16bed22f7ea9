"""Bad input, strangers and broken parts get a clear refusal, and never a way to a model host."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.gateway.live_run import eventually
from tests.interception.fuzz import fuzz
from tests.interception.mocks import curl_chat, python

HELLOS = """
import contextlib, socket, ssl
outgoing = ssl.MemoryBIO()
try:
    ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="api.openai.com").do_handshake()
except ssl.SSLWantReadError:
    hello = outgoing.read()
def records(body, size):
    parts = [body[at : at + size] for at in range(0, len(body), size)]
    return b"".join(hello[:3] + len(part).to_bytes(2) + part for part in parts)
huge = b"\\1" + (60000).to_bytes(3) + bytes(60000)
for data in (hello[:5] + bytes(len(hello) - 5), hello[:60], records(huge, 16384), records(hello[5:], 7)):
    with socket.create_connection(("api.openai.com", 443)) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(ConnectionError):  # The alert may come before the last bytes have gone.
            for at in range(0, len(data), 50):
                client.sendall(data[at : at + 50])
        if data == hello[:60]:
            client.shutdown(socket.SHUT_WR)
        print({21: "alert", 22: "handshake"}[client.recv(1)[0]])
"""


def test_a_broken_or_oversized_hello_gets_an_alert_and_one_in_pieces_is_read_whole(capped, provider):
    result = capped(f"{python(HELLOS)}; {curl_chat()}")
    assert result.stdout.split() == ["alert", "alert", "alert", "handshake", "200"], result.stderr
    for cause in ("is malformed", "is incomplete", "is larger than 32 KB"):
        assert f"a connection from python was refused: its TLS hello {cause}" in result.stderr


def test_a_host_header_that_differs_from_the_tls_name_is_refused(capped, provider):
    result = capped("curl -sS -w %{http_code} -H host:api.anthropic.com https://api.openai.com/v1/models")
    assert "Host header names another host" in result.stdout and result.stdout.endswith("421")
    assert not provider.requests


def test_a_tunnel_to_a_model_host_that_asks_for_another_name_is_refused(capped, provider):
    result = capped("curl -s --connect-to ::api.openai.com: https://api.anthropic.com/v1/models")
    assert "a model host, asked for api.anthropic.com" in result.stderr and not provider.requests


def test_what_fuzzing_has_found_stays_fixed(network):
    assert fuzz(network, seconds=0) == []


def test_a_model_host_at_another_port_is_refused_by_name(capped, network, provider):
    network.serve(provider.url, "api.openai.com", port=8443, address=provider.address)
    result = capped(curl_chat(base="https://api.openai.com:8443/v1"))
    assert "api.openai.com is a model host" in result.stderr and not provider.requests


@pytest.mark.parametrize("flags", [(), ("--no-fence",)])
def test_the_proxy_serves_only_the_runs_processes(flags, network, provider, site):
    without_login = "curl -sS -x ${HTTPS_PROXY#*@} https://files.example/hello.txt"
    script = f"echo ${{HTTPS_PROXY#*@}}; read _; {without_login}"
    run = network.start("spendgate", "run", "--max-usd", "1", *flags, "--", "sh", "-c", script)
    address = run.stdout.readline().strip()
    for proxy in (address, f"spendgate:wrong@{address}"):
        for url in ("https://api.openai.com/v1/models", "https://files.example/", "http://files.example/"):
            refused = network.run("curl", "-sS", "-x", proxy, url)
            assert "407" in refused.stderr or "only the processes of its run" in refused.stdout
    assert "this port is a run's HTTP proxy" in network.run("curl", "-sS", f"http://{address}/").stdout
    assert not provider.requests and not site.paths
    # The fence knows a process of the run without its login, which Chromium, for one, does not send.
    assert run.communicate("\n")[0] == ("" if flags else "hello\n")


def test_only_host_refuses_the_other_hosts_and_names_them(capped, provider, site):
    calls = [
        f"curl -s {options} https://{host}.example/hello.txt || echo refused"
        for options in ("", "--noproxy '*'")
        for host in ("files", "other")
    ]
    result = capped("; ".join([*calls, curl_chat()]), "--only-host", "FILES.example", "--only-host", "*.github.com")
    assert result.stdout.split() == ["hello", "refused", "hello", "refused", "200"]
    assert result.stderr.count("other.example was refused, as no --only-host names it") == 1
    assert len(site.paths) == 2


def test_only_host_takes_a_host_and_not_an_address(spendgate):
    result = spendgate("run", "--max-usd", "1", "--only-host", "https://github.com/", "--", "true")
    assert result.returncode == 2 and "such as github.com" in result.stderr


@pytest.mark.parametrize(
    ("client", "said"),
    [
        (curl_chat("--cacert $MOCK_CA"), "curl rejected this run's certificate for api.openai.com"),
        (
            "NODE_EXTRA_CA_CERTS= SSL_CERT_FILE= node -e 'fetch(\"https://api.openai.com/v1/models\").catch(() => {})'",
            "rejected this run's certificate for api.openai.com",
        ),
    ],
    ids=["curl", "node"],
)
def test_a_client_that_rejects_our_certificate_is_named_with_the_remedy(client, said, capped, network, provider):
    result = capped(client, env={"MOCK_CA": str(network.ca)})
    assert said in result.stderr and "SSL_CERT_FILE" in result.stderr
    assert not provider.requests


def test_a_client_that_speaks_only_http_2_is_named_with_the_remedy(capped, provider):
    connect = 'require("http2").connect("https://api.openai.com", {ALPNProtocols: [], allowHTTP1: false})'
    result = capped(f'node -e \'{connect}.on("error", () => {{}}).request().on("error", () => {{}})\'')
    assert "node spoke HTTP/2" in result.stderr and "Have it use HTTP/1.1" in result.stderr
    assert "sent none" not in result.stderr and not provider.requests


def test_with_the_run_and_its_keeper_dead_model_hosts_stay_unreachable(network, provider, tmp_path):
    wait = "touch ready; for _ in $(seq 600); do [ -e go ] || sleep 0.1; done"
    (tmp_path / "daemon.sh").write_text("; ".join([wait, curl_chat("--noproxy '*'"), "mv said.part said"]))
    script = "setsid -f sh daemon.sh > said.part 2>/dev/null; read _"
    run = network.start("spendgate", "run", "--max-usd", "1", "--", "sh", "-c", script, env={"TMPDIR": str(tmp_path)})
    eventually((tmp_path / "ready").exists)
    children = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
    (keeper,) = [pid for pid in children if b"keeper" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    os.kill(int(keeper), signal.SIGKILL)
    run.kill()
    run.wait()
    (tmp_path / "go").touch()
    eventually((tmp_path / "said").exists)
    assert (tmp_path / "said").read_text() == "000\n" and not provider.requests


DENY_AND_RUN = """
import ctypes, os, sys
seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
context = ctypes.c_void_p(seccomp.seccomp_init(0x7FFF0000))
seccomp.seccomp_rule_add(context, 0x50001, seccomp.seccomp_syscall_resolve_name(sys.argv[1].encode()), 0)
assert seccomp.seccomp_load(context) == 0
os.execvp(sys.argv[2], sys.argv[2:])
"""


@pytest.mark.parametrize("denied", ["pidfd_getfd", "process_vm_readv", "seccomp"])
def test_where_a_container_denies_the_fence_the_run_says_so_in_one_line_and_goes_on(denied, network, provider):
    run = ["spendgate", "run", "--max-usd", "1", "--", "sh", "-c", f"echo started >&2; {curl_chat()}"]
    result = network.run(sys.executable, "-c", DENY_AND_RUN, denied, *run)
    first, second, *_ = result.stderr.splitlines()
    assert first.startswith("spendgate: no fence (") and second == "started"
    assert (result.returncode, result.stdout) == (0, "200\n") and "1 sent" in result.stderr


def test_an_orphan_stays_in_the_runs_ancestry_and_is_reaped(capped):
    orphan = "setsid -f sh -c 'sleep 0.2; echo $$ $(cut -d\" \" -f4 /proc/$$/stat) > o.part; mv o.part orphan'"
    gone = "until [ -e orphan ] && read pid parent < orphan && [ ! -e /proc/$pid ]; do sleep 0.05; done"
    parent, run = capped(f"{orphan}; {gone}; echo $parent $PPID").stdout.split()
    assert parent == run
