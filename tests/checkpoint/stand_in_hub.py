"""The part of the hub's protocol that a download uses, on loopback: a redirect with the file's tag, then ranges."""

import hashlib
import re
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub:
    def __init__(self, files):
        self.files = files  # bytes, by (repository, revision, name)
        self.url = self.cdn_url = None
        self.faults = defaultdict(list)  # by name, for its next pieces in turn: "cut", "flip", "whole" or a status
        self.gives_hashes = True
        self.serves_ranges = True
        self.broken_from = {}  # by name, the byte from which no GET is answered
        self.sent = Counter()  # bytes, by name
        self.tokens = {"hub": set(), "cdn": set()}


@contextmanager
def serving(hub):
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
    hub.url, hub.cdn_url = (f"http://127.0.0.1:{server.server_port}" for server in servers)
    for server, role in zip(servers, hub.tokens, strict=True):
        server.hub, server.role = hub, role
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield hub
    finally:
        for server in servers:
            server.shutdown()
            server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        route = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/([^/]+)", self.path)
        if route is None or route.groups() not in hub.files:
            return self._head(404)
        hub.tokens[self.server.role].add(self.headers["Authorization"])
        data, name = hub.files[route.groups()], route[3]
        if self.server.role == "hub":
            tag = f'"{hashlib.sha256(data).hexdigest()}"'
            linked = {"X-Linked-Etag": tag, "X-Linked-Size": len(data), "X-Repo-Commit": route[2]}
            return self._head(302, {"Location": hub.cdn_url + self.path} | (linked if hub.gives_hashes else {}))

        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        if not hub.serves_ranges:
            return self._head(200, {"Content-Length": len(data)})
        if last == 0:  # a look at the file. The tag is like Xet's: 64 digits, but no SHA-256
            return self._head(206, {"Content-Range": f"bytes 0-0/{len(data)}", "ETag": f'"{"ab" * 32}"'})
        fault = hub.faults[name].pop(0) if hub.faults[name] else None
        if last >= hub.broken_from.get(name, len(data)):
            return None
        if isinstance(fault, int):
            return self._head(fault, {"Retry-After": 0, "X-Error-Message": "The token is expired"})
        if fault == "whole":
            return self._head(200, {"Content-Length": len(data)})
        body = bytearray(data[first : last + 1])
        self._head(206, {"Content-Length": len(body), "Content-Range": f"bytes {first}-{last}/{len(data)}"})
        if fault == "flip":
            body[len(body) // 2] ^= 1
        if fault == "cut":
            del body[len(body) // 2 :]
        hub.sent.update({name: len(body)})
        self.wfile.write(body)

    def _head(self, status, headers=()):
        self.send_response(status)
        for name, value in ({"Content-Length": 0} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass
