"""A small object server on loopback, which adds delay, counts requests and injects faults.

`python -m tests.remote.server FOLDER SECONDS` prints its URL, and serves until its input closes.
"""

import contextlib
import email.utils
import json
import os
import socket
import socketserver
import struct
import sys
import threading
import time
import urllib.parse
from pathlib import Path


class Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 512

    def __init__(self, folder, delay=0.0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.delay, self.url = (
            Path(folder),
            delay,
            f"http://127.0.0.1:{self.server_address[1]}",
        )
        self.log = []  # The path and the bytes sent, for each answer with content.
        # What the next requests get: a status, "reset", "stall", "cut", "short" or "shifted".
        self.faults = []
        self.ignores = set()  # Any of "range", "if-match" and "etag".
        self.refusals = {}  # The status for each path that ends in one of these ways.
        self.secret = None  # A text that each request must have, in its query or headers.
        # A barrier that requests wait at, to show that they are in flight together.
        self.gate = None
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.stopped.set(), self.shutdown(), self.server_close()

    def fetched(self, suffix=""):
        return [size for path, size in self.log if path.endswith(suffix)]


class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            while line := self.rfile.readline().decode():
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                headers = {
                    name.lower(): value for name, _, value in (one.partition(": ") for one in lines)
                }
                self.method, target, _ = line.split()
                if self.answer(target, headers) == "close":
                    # A forked child may hold the socket too.
                    return self.connection.shutdown(socket.SHUT_RDWR)

    def head(self, status, length=0, **headers):
        lines = [f"HTTP/1.1 {status} X", f"Content-Length: {length}"]
        lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
        self.wfile.write("\r\n".join([*lines, "", ""]).encode())

    def body(self, data, kind):
        (
            self.head(200, len(data), Content_Type=kind),
            self.wfile.write(data * (self.method != "HEAD")),
        )

    def answer(self, target, headers):
        server, name = self.server, urllib.parse.unquote(target.partition("?")[0])
        if name == "/.counts":
            return self.body(
                json.dumps([len(server.log), sum(server.fetched())]).encode(), "application/json"
            )
        time.sleep(server.delay)
        if server.gate is not None:
            server.gate.wait(20)
        fault = None
        with contextlib.suppress(IndexError):
            fault = server.faults.pop(0)
        if fault == "stall":
            return server.stopped.wait() and "close"
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return "close"
        if isinstance(fault, int):
            return self.head(fault, Retry_After=0)
        if server.secret is not None and server.secret not in f"{target} {headers}":
            return self.head(403)
        for ending, status in server.refusals.items():
            if name.endswith(ending):
                return self.head(status)
        if name.startswith("/moved/"):
            return self.head(302, Location=target.removeprefix("/moved"))
        path = server.folder / name.lstrip("/")
        if path.is_dir():
            names = (urllib.parse.quote(one.name) + "/" * one.is_dir() for one in path.iterdir())
            return self.body(
                "".join(f'<a href="{one}">{one}</a>' for one in names).encode(), "text/html"
            )
        if not path.is_file():
            return self.head(404)
        with open(path, "rb") as file:
            return self.send(name, file, headers, fault)

    def send(self, name, file, headers, fault):
        server, status = self.server, os.fstat(file.fileno())
        size, tag = status.st_size, f'"{status.st_ino}-{status.st_ctime_ns}"'
        fields = {
            "Last_Modified": email.utils.formatdate(status.st_mtime, usegmt=True),
            "Accept_Ranges": "bytes",
        }
        fields |= {} if "etag" in server.ignores else {"ETag": tag}
        if "if-match" not in server.ignores and headers.get("if-match", tag) != tag:
            return self.head(412)
        first, last, code = 0, size - 1, 200
        if "range" in headers and "range" not in server.ignores:
            first, last = (
                int(number) for number in headers["range"].removeprefix("bytes=").split("-")
            )
            if first >= size:
                return self.head(416, Content_Range=f"bytes */{size}", **fields)
            last, code = min(last, size - 1) - (fault == "short"), 206
            first, last = (first - 1, last - 1) if fault == "shifted" else (first, last)
            fields["Content_Range"] = f"bytes {first}-{last}/{size}"
        count = last + 1 - first
        if self.method == "HEAD":
            return self.head(code, count, **fields)
        server.log.append((name, count))
        self.head(code, count, **fields)
        if sent := count // 2 if fault == "cut" else count:
            self.connection.sendfile(file, first, sent)
        return "close" if fault == "cut" else None


if __name__ == "__main__":
    with Server(sys.argv[1], float(sys.argv[2])) as running:
        print(running.url, flush=True)
        sys.stdin.read()
