"""An HTTP server on loopback that counts its traffic, and can refuse or drop requests."""

import gc
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        server, body = self.server, self.answer()
        with server.lock:
            if server.drops and len(body) > server.drop_after:
                server.drops -= 1
                body = body[: server.drop_after]
                server.files.update(server.files_after_drop)
            server.sent += len(body)
        self.wfile.write(body)

    def answer(self):
        server, path = self.server, self.path.partition("?")[0]
        file = server.files.get(self.path, server.files.get(path))
        body = memoryview(file or b"")
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        first = int(wanted[1]) if wanted else 0
        with server.lock:
            server.requests.append(self.command)
            server.targets.append(self.path)
            refusal = server.refusals.pop(0) if server.refusals else None
        if refusal := refusal or server.on_request(self.command, path, first):
            status, headers = refusal
            self.send_response(status)
            for header in {"Content-Length": "0", **headers}.items():
                self.send_header(*header)
            self.end_headers()
            return b""
        if self.headers.get("Authorization") != server.password:
            status, body = 403, b""
        elif file is None:
            status = 404
        elif wanted and server.takes_ranges:
            body = body[first : int(wanted[2] or len(file)) + 1]
            status = 206 if body else 416
        else:
            status = 200
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 206:
            self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(file)}")
        if server.version_header:
            self.send_header(server.version_header, f'"{hash(file)}"')
        for header in server.headers.items():
            self.send_header(*header)
        self.end_headers()
        return body


class Server(ThreadingHTTPServer):
    """A test changes these attributes while it runs.

    Attributes:
        files: The bytes at each path, which may have a query.
        headers: Further headers for each file.
        targets: The path and query of every request, as they were sent.
        requests: The method of each request so far.
        sent: The bytes of their bodies, whether or not the client took them all.
        refusals: A status and headers for each of the next requests.
        on_request: Gets the method, the path and the first byte wanted, and may return a refusal.
        drops: How many of the next bodies end after `drop_after` bytes.
        files_after_drop: Files that are replaced when that happens.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.lock = f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.files, self.requests, self.sent = {}, [], 0
        self.headers, self.targets = {}, []
        self.refusals, self.on_request = [], lambda method, path, first: None
        self.drops, self.drop_after, self.files_after_drop = 0, 9000, {}
        self.takes_ranges, self.password, self.version_header = True, None, "ETag"

    def handle_error(self, *_):
        """A client may hang up at any time."""

    def settle(self):
        """Wait until no more is being asked for."""
        before = None
        while before != (before := (len(self.requests), self.sent)):
            threading.Event().wait(0.05)

    def traffic(self):
        """The requests and the bytes since the last call."""
        with self.lock:
            counts, self.requests, self.sent = (len(self.requests), self.sent), [], 0
        return counts


@contextmanager
def serving():
    with Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            # Or a request that was cancelled late could take a later test's pauses.
            wait_for_downloads()
            server.shutdown()
            thread.join()
    gc.collect()  # A connection that was left open warns now, and not in some later test.


def wait_for_downloads():
    """Wait until every request that the package has begun in the background has ended."""
    while threads := [each for each in threading.enumerate() if each.name == "tfrecord_lite"]:
        for thread in threads:
            thread.join(60)
            assert not thread.is_alive()
