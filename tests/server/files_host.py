"""A web server on loopback that notes what it is asked. `/file/N` has N bytes, and `/to?URL` redirects."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, dict(self.headers)))
        path, _, target = self.path.partition("?")
        with contextlib.suppress(ConnectionError):
            if path in self.server.files:
                self.answer(200, self.server.files[path])
            elif path.startswith("/file/"):
                self.answer(200, b"x" * int(path.removeprefix("/file/")))
            elif path in ("/to", "/loop"):
                self.answer(302, b"", {"Location": target or "/loop", "Set-Cookie": "a=b"})
            elif path == "/cut":
                self.answer(200, b"x", {"Content-Length": "9"})
            elif path in ("/endless", "/stalled"):
                self.send_response(200)
                self.end_headers()
                while not self.server.closing.wait(0.001):
                    self.wfile.write(b"x" * 400 * (path == "/endless"))
            else:
                self.answer(404, b"a secret")

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def files_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as host:
        host.asked, host.files, host.closing = [], {}, threading.Event()
        host.domain = f"127.0.0.1:{host.server_port}"
        host.url = f"http://{host.domain}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.closing.set()
            host.shutdown()
