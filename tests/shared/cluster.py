"""A throw-away PostgreSQL cluster, and a link to it that can be cut."""

import itertools
import os
import pwd
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psycopg

PASSWORD = "open-sesame"


def find_binaries():
    """The folder that holds `initdb`, or None."""
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((path.parent for path in installed), key=lambda folder: float(folder.parent.name), default=None)


def wait_until(condition, seconds=30):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.02)
    return result


class Cluster:
    def __init__(self, binaries):
        self._binaries = binaries
        self._folder = Path(tempfile.mkdtemp(prefix="spendgate-pg-"))
        self._numbers = itertools.count()
        self._database = None
        self._as = {"cwd": self._folder}
        (self._folder / "password").write_text(PASSWORD)
        if os.getuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._as |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        options = ["-D", "data", "-U", "owner", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-sync"]
        subprocess.run([binaries / "initdb", *options], check=True, stdout=subprocess.DEVNULL, **self._as)
        self.start()

    def url(self, database="postgres"):
        return f"postgresql://owner:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def sql(self, statement, url=None):
        with psycopg.connect(url or self.url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        name = f"test_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name)

    def recycled_database(self):
        """An empty database: the last one that this gave, cleared and renamed, which is far quicker to tidy up."""
        last, self._database = self._database, f"test_{next(self._numbers)}"
        if last is None:
            self.sql(f"CREATE DATABASE {self._database}")
        else:
            self.sql(f"ALTER DATABASE {last} ALLOW_CONNECTIONS false")
            self.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{last}'")
            wait_until(lambda: not self.sql(f"SELECT 1 FROM pg_stat_activity WHERE datname = '{last}'"))
            self.sql(f"ALTER DATABASE {last} RENAME TO {self._database}")
            self.sql(
                f"ALTER DATABASE {self._database} ALLOW_CONNECTIONS true; ALTER DATABASE {self._database} RESET ALL"
            )
            self.sql("DROP SCHEMA IF EXISTS spendgate, public CASCADE; CREATE SCHEMA public", self.url(self._database))
        return self.url(self._database)

    def start(self):
        command = [self._binaries / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._server = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._as)
        wait_until(self._answers, 60)

    def crash(self):
        """Ends at once, without a checkpoint, so that the next start recovers from the log."""
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self.crash()
        shutil.rmtree(self._folder)

    def _answers(self):
        assert self._server.poll() is None, "PostgreSQL did not start"
        with suppress(psycopg.OperationalError):
            return self.sql("SELECT 1")


class Link:
    """Relays to the cluster while `state` is "up". "cut" drops connections, and "silent" swallows their bytes."""

    def __init__(self, cluster, url):
        self.state = "up"
        self.lose_reply_to = None  # The next message with these bytes arrives, but the link drops before its answer.
        self._port = cluster.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{cluster.port}/", f":{self._listener.getsockname()[1]}/")
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self):
        self.state = "closed"
        self._thread.join()
        self._listener.close()

    def _accept(self):
        while self.state != "closed":
            if select.select([self._listener], [], [], 0.05)[0]:
                threading.Thread(target=self._relay, args=[self._listener.accept()[0]], daemon=True).start()

    def _relay(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as server:
            other = {client: server, server: client}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self.state in ("up", "silent"):
                if self.state == "silent":
                    while self.state == "silent":
                        time.sleep(0.02)
                    return
                for source in select.select(other, [], [], 0.02)[0]:
                    if self.state != "up":
                        break
                    if not (data := source.recv(1 << 16)):
                        return
                    other[source].sendall(data)
                    if source is client and self.lose_reply_to and self.lose_reply_to in data:
                        self.lose_reply_to = None
                        server.recv(1 << 16)
                        return
