"""The fence under strain, and where it cannot read a program's address."""

import shutil
import subprocess
import sys

from tests.gateway.live_run import value
from tests.interception.mocks import curl_chat, python, times

UNDER_SIGNALS = """
import asyncio, os, signal, socket, ssl, threading, time
def pester():
    while True:
        os.kill(os.getppid(), signal.SIGCHLD)
        time.sleep(0.0005)
threading.Thread(target=pester, daemon=True).start()
context = ssl.create_default_context()
async def issuer():
    reader, writer = await asyncio.open_connection("api.openai.com", 443, ssl=context)
    writer.write(b"GET /v1/models HTTP/1.1\\r\\nHost: api.openai.com\\r\\n\\r\\n")
    await reader.readline()
    return writer.get_extra_info("peercert")["issuer"][0][0][1].split()[0]
async def main():
    print(*await asyncio.gather(*(issuer() for _ in range(200))))
caller = threading.Thread(target=asyncio.run, args=[main()])
caller.start(), caller.join()
"""
AS_UNDER_YAMA = """
import socket, subprocess, sys
from spendgate.agent.fence.filter import FencedThread
from spendgate.agent.fence.listener import FenceListener
from spendgate.gateway.proxy.rules import HostPort, ProxyRules
def denied(*_):
    raise PermissionError
fence = FencedThread()
fence.kernel.read_memory = denied
rules = ProxyRules([], [], {}, [], HostPort("127.0.0.1", 1), "")
FenceListener(fence.kernel, fence.listener, rules, None).thread.start()
fence.call(lambda: subprocess.run([sys.executable, "-c", sys.argv[1]]))
"""
EACH_KIND = """
import errno, socket
server = socket.socket(socket.AF_UNIX)
server.bind("s"), server.listen()
print(socket.socket(socket.AF_UNIX).connect_ex("s"))
print(socket.socket(type=socket.SOCK_DGRAM).connect_ex(("127.0.0.1", 53)))
print(errno.errorcode[socket.socket().connect_ex(("api.openai.com", 443))])
"""


def test_many_connections_at_once_from_a_second_thread_are_all_diverted_while_signals_arrive(capped, provider):
    result = capped(f"exec {python(UNDER_SIGNALS)}")
    assert result.stdout.split() == ["spendgate"] * 200, result.stderr


def test_a_program_that_cannot_be_read_cannot_connect(capped, provider, tmp_path):
    shutil.copy(shutil.which("curl"), tmp_path / "curl")
    (tmp_path / "curl").chmod(0o111)
    assert capped("./" + curl_chat("--noproxy '*'")).stdout == "000\n"
    assert not provider.requests


def test_where_addresses_cannot_be_read_only_tcp_is_refused(network, provider):
    result = network.run(sys.executable, "-c", AS_UNDER_YAMA, EACH_KIND)
    assert result.stdout.split() == ["0", "0", "EACCES"], result.stderr


def test_an_address_and_key_from_dotenv_are_capped(capped, network, provider, tmp_path):
    network.serve(provider.url, "private.example", port=8000, tls=False)
    (tmp_path / ".env").write_text("OPENAI_BASE_URL=http://private.example:8000/v1\n")
    result = capped(". ./.env; " + times(8, curl_chat("--noproxy '*'", "$OPENAI_BASE_URL")))
    assert result.returncode == 3 and value(tmp_path / "run.md") == provider.bill <= 0.05
    assert {request.headers["host"] for request in provider.requests} == {"private.example:8000"}


def test_the_deadline_follows_a_clock_that_jumps_as_it_does_after_a_sleep():
    script = """
import os
from spendgate.agent.child import Child
left = iter([3600.0])
print(Child(["sleep", "600"], os.environ, lambda start: start()).wait(lambda: next(left, -1.0)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "(143, True)\n"
