"""A model hub on a local port, for the official client. A repository is a folder."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        found = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(tree|revision|resolve|paths-info)/([^/]+)/?(.*))?", path
        )
        if not found or not (folder := self.server.root / found[1]).is_dir():
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        if found[3] not in (None, "main", self.server.commit):
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*")) if file.is_file()}
        if found[2] == "resolve":
            return (
                self.answer(403, headers={"X-Error-Code": "GatedRepo"})
                if "gated" in path
                else self.send(files, found[4])
            )
        entries = [
            {"type": "file", "path": name, "size": f.stat().st_size, "oid": self.server.commit}
            for name, f in files.items()
        ]
        info = {"id": found[1], "sha": self.server.commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(entries if found[2] in ("tree", "paths-info") else info).encode())

    do_HEAD = do_POST = do_GET

    def send(self, files, name):
        if name not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        data, status = files[name].read_bytes(), 200
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": self.server.commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            data, status = data[int(span[1]) : int(span[2] or len(data)) + 1], 206
        if self.command == "GET":
            self.server.sent[name] = self.server.sent.get(name, 0) + len(data)
        return self.answer(status, data, headers)

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(root):
    """Its `env` points a command at it, with empty caches. `sent` counts the bytes of each file."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.sent, server.commit = root / "repos", {}, "c" * 40
        server.env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(root / "downloads"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
            "RAPIDMOE_HOME": str(root / "home"),
        }
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
