"""An HTTP server on loopback that answers as a test tells it to."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def scripted_host(answer):
    """`answer(method, path, headers, body)` gives a status and a JSON body, or None to close the connection."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            if reply := answer(self.command, self.path, dict(self.headers), body):
                self.send_response(reply[0])
                self.send_header("content-type", "application/json")
                self.end_headers()
                self.wfile.write(reply[1])

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
