"""A real HTTP server on the loopback address, which fails in the ways that dataset hosts do."""

import contextlib
import hashlib
import threading
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

QUOTA_PAGE = b"<!DOCTYPE html><html><head><title>Quota exceeded</title></head><body>Come back later.</body></html>"


class Server:
    """`with Server() as server: url = server.add("a.zip", path_or_bytes, "cut", 429)`.

    Each fault spoils one request, in order; with `forever=True` the last one spoils all that follow. A fault is an
    HTTP status, a pair of a status and headers, the bytes of a web page, or one of:

    cut       half of what was asked for, then the connection closes
    stall     half of it, then silence
    silent    no answer at all
    no-range  the whole file, whatever range was asked for
    no-range-cut  the first half of the file, whatever range was asked for
    chunked, chunked-cut  the whole file or its first half, with no length announced and no ranges
    html      a quota page with status 200
    corrupt   one byte changed
    """

    def __init__(self):
        self.files, self.requests, self.paths = {}, [], []
        self.stalled = threading.Event()
        self._faults, self._forever = defaultdict(deque), set()
        self._released = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._released.set()
        self._http.shutdown()
        self._http.server_close()

    def add(self, name, content, *faults, forever=False):
        self.files[name] = content.read_bytes() if isinstance(content, Path) else content
        self._faults[name] = deque(faults)
        (self._forever.add if forever else self._forever.discard)(name)
        return f"{self.url}/{quote(name)}"

    def add_folder(self, folder):
        """Serve every file under `folder`, and return the base address."""
        for path in folder.rglob("*"):
            if path.is_file():
                self.add(path.relative_to(folder).as_posix(), path)
        return f"{self.url}/"

    def offsets(self, name):
        """The first byte that each request for `name` asked for."""
        return [offset for asked, offset in self.requests if asked == name]

    def _next_fault(self, name):
        faults = self._faults[name]
        if len(faults) == 1 and name in self._forever:
            return faults[0]
        return faults.popleft() if faults else None

    def _stall(self):
        self.stalled.set()
        self._released.wait(60)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server.owner
        name = unquote(urlsplit(self.path).path[1:])
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        server.paths.append(self.path)
        server.requests.append((name, offset))
        fault = server._next_fault(name) if name in server.files else 404
        fault = QUOTA_PAGE if fault == "html" else (fault, {}) if isinstance(fault, int) else fault
        with contextlib.suppress(ConnectionError):
            if isinstance(fault, tuple):
                self._answer(*fault, b"")
            elif isinstance(fault, bytes):
                self._answer(200, {"Content-Type": "text/html"}, fault)
            elif fault in ("chunked", "chunked-cut"):
                content = server.files[name]
                body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(content), content)
                self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
                self.wfile.write(body if fault == "chunked" else body[: len(body) // 2])
            elif fault == "silent":
                server._stall()
            else:
                self._send_file(server.files[name], 0 if fault in ("no-range", "no-range-cut") else offset, fault)

    def _send_file(self, content, offset, fault):
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()[:16]}"'}
        if offset and offset >= len(content):
            return self._answer(416, {"Content-Range": f"bytes */{len(content)}"}, b"")
        if offset:
            headers["Content-Range"] = f"bytes {offset}-{len(content) - 1}/{len(content)}"
        body = content[offset:]
        if fault == "corrupt":
            body = body[:-1] + bytes([body[-1] ^ 1])
        sent = len(body) // 2 if fault in ("cut", "stall", "no-range-cut") else None
        self._answer(206 if offset else 200, headers, body, sent)
        if fault == "stall":
            self.server.owner._stall()

    def _answer(self, status, headers, body, sent=None):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body[:sent])
