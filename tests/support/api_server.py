"""A JSON service on loopback, from which stand-ins for providers' APIs are made."""

import io
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.parse import parse_qs, urlsplit

HANG_UP = object()


@dataclass
class Request:
    method: str
    path: str
    query: dict[str, list[str]]
    headers: dict[str, str]  # names in lower case
    body: object


@dataclass
class Reply:
    status: int = 200
    body: object = None  # bytes are sent as they are, and anything else as JSON
    headers: dict[str, str] = field(default_factory=dict)


class ApiServer:
    """A context manager. The socket is made with the object, so make that inside `lab.controller_network()`.

    Subclasses fill `routes` with (method, path pattern, handler). A handler takes the request and the pattern's groups.
    """

    def __init__(self, address="127.0.0.1"):
        self.routes = []
        self.requests = []
        self.delay = 0  # seconds that the service takes over whatever it does in the background
        self._due = []
        self._ids = itertools.count()
        self._faults = []
        self._lock = threading.Lock()
        self._server = _Server((address, 0), _Handler)
        self._server.answer = self._answer
        self.url = f"http://{address}:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.002,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def fail(self, pattern, reply, times=1):
        """Give `reply`, or HANG_UP, to the next requests whose `METHOD /path` holds the pattern."""
        self._faults += [(pattern, reply)] * times

    def new_id(self, prefix):
        return f"{prefix}{next(self._ids)}"

    def later(self, change):
        self._due.append((time.monotonic() + self.delay, change))

    def hold_back(self, seconds):
        self.delay = seconds
        self._due = [(due + seconds, change) for due, change in self._due]

    def catch_up(self, fully=False):
        """Make the background changes that are due, or all of them."""
        while self._due and (fully or self._due[0][0] <= time.monotonic()):
            self._due.pop(0)[1]()

    def handle(self, request):
        for method, pattern, handler in self.routes:
            if method == request.method and (match := re.fullmatch(pattern, request.path)):
                return handler(request, *match.groups())
        return Reply(404)

    def open_url(self, url, method, data, headers, **_):
        """Take the place of Ansible's `open_url`, for tests that send too many requests to use a socket."""
        reply = self._answer(_request(method, url, headers, data))
        if reply is HANG_UP:
            raise ConnectionResetError
        if reply.status >= 300:
            raise HTTPError(url, reply.status, "Error", reply.headers, io.BytesIO(_encoded(reply)))
        return io.BytesIO(_encoded(reply))

    def _answer(self, request):
        with self._lock:
            self.requests.append(request)
            for index, (pattern, _) in enumerate(self._faults):
                if re.search(pattern, f"{request.method} {request.path}"):
                    return self._faults.pop(index)[1]
            self.catch_up()
            return self.handle(request)


def _request(method, url, headers, body):
    parts, lower_case = urlsplit(url), {name.lower(): value for name, value in headers.items()}
    return Request(method, parts.path, parse_qs(parts.query), lower_case, json.loads(body or "null"))


def _encoded(reply):
    data = b"" if reply.body is None else reply.body
    return data if isinstance(data, bytes) else json.dumps(data).encode()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.server.answer(_request(self.command, self.path, self.headers, body))
        if reply is HANG_UP:
            return
        data = _encoded(reply)
        self.send_response(reply.status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PATCH = do_DELETE = serve

    def log_message(self, *_):
        pass
