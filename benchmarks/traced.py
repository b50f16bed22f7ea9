"""`spendgate`, traced: `python traced.py PORT ARGUMENT...`.

Each connection to the port is sent the package's files in which a function has run since the connection before. The
threads that wait for the child, post the status and warn the owner are left out, as no call passes through them.
"""

import socket
import sys
import threading
from pathlib import Path
from types import FrameType

import spendgate.cli

_PACKAGE = Path(spendgate.__file__).parent
_TIMERS = ("spendgate-status", "spendgate-owner")
_files: set[str] = set()


def _note(frame: FrameType, event: str, _: object) -> None:
    if event == "call" and threading.current_thread().name not in _TIMERS:
        _files.add(frame.f_code.co_filename)


def _report(listener: socket.socket) -> None:
    while True:
        with listener.accept()[0] as client:
            ours = [path for path in map(Path, sorted(_files)) if path.is_relative_to(_PACKAGE)]
            _files.clear()
            client.sendall(" ".join(str(path.relative_to(_PACKAGE)) for path in ours).encode())


if __name__ == "__main__":
    threading.Thread(target=_report, args=[socket.create_server(("127.0.0.1", int(sys.argv[1])))], daemon=True).start()
    threading.setprofile(_note)  # For every thread but the main one.
    sys.exit(spendgate.cli.main(sys.argv[2:]))
