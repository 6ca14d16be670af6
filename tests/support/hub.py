"""A model hub on a local port, for the official client. A repository is a folder."""

import base64
import hashlib
import json
import os
import re
import shutil
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def is_lfs(name):
    return name.endswith(".gguf")


def describe(name, file, commit):
    entry = {"type": "file", "path": name, "size": file.stat().st_size, "oid": commit}
    if is_lfs(name):
        with file.open("rb") as content:
            sha256 = hashlib.file_digest(content, "sha256").hexdigest()
        entry["lfs"] = {"size": entry["size"], "oid": sha256, "pointerSize": 130}
    return entry


def create_repo(server, body):
    request = json.loads(body)
    repo = f"{request['organization']}/{request['name']}"
    (server.root / repo).mkdir(parents=True, exist_ok=True)
    (server.root / repo / ".gitattributes").write_text("*.gguf filter=lfs diff=lfs merge=lfs -text\n")
    return {"url": f"{server.env['HF_ENDPOINT']}/{repo}"}


def choose_upload_modes(server, body):
    modes = {file["path"]: "lfs" if is_lfs(file["path"]) else "regular" for file in json.loads(body)["files"]}
    return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}


def offer_lfs_urls(server, body):
    objects = json.loads(body)["objects"]
    for each in objects:
        each["actions"] = {"upload": {"href": f"{server.env['HF_ENDPOINT']}/lfs/{each['oid']}"}}
    return {"transfer": "basic", "objects": objects}


def store_lfs_object(server, body, oid):
    server.lfs_objects[oid] = body


def commit_files(server, body, repo):
    """Adds a commit to main. The one before it can still be named."""
    folder = server.root / repo
    server.other_commits[server.commit] = shutil.copytree(folder, server.root.parent / "history" / server.commit)
    server.commit = hashlib.sha1(server.commit.encode() + body).hexdigest()
    for line in map(json.loads, body.splitlines()):
        value = line["value"]
        if line["key"] == "file":
            (folder / value["path"]).write_bytes(base64.b64decode(value["content"]))
        elif line["key"] == "lfsFile":
            (folder / value["path"]).write_bytes(server.lfs_objects[value["oid"]])
    return {"commitOid": server.commit, "commitUrl": f"{server.env['HF_ENDPOINT']}/{repo}/commit/{server.commit}"}


UPLOAD_ROUTES = {
    r"POST /api/repos/create": create_repo,
    r"POST /api/validate-yaml": lambda server, body: {},
    r"POST /api/models/[^/]+/[^/]+/preupload/main": choose_upload_modes,
    r"POST /[^/]+/[^/]+\.git/info/lfs/objects/batch": offer_lfs_urls,
    r"PUT /lfs/(\w+)": store_lfs_object,
    r"POST /api/models/([^/]+/[^/]+)/commit/main": commit_files,
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, path))
        for pattern, upload_route in UPLOAD_ROUTES.items():
            if found := re.fullmatch(pattern, f"{self.command} {path}"):
                reply = upload_route(self.server, body, *map(unquote, found.groups()))
                return self.answer(200, json.dumps(reply).encode())
        found = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)(?:/(tree|revision|resolve|paths-info)/([^/]+)/?(.*))?", path
        )
        if not found or not (self.server.root / found[1]).is_dir():
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        repo, route, revision, name = (unquote(group or "") for group in found.groups())
        if statuses := self.server.failures.get((self.command, route)):
            return self.answer(statuses.pop(0), headers={"Retry-After": 3})
        commit = {"": self.server.commit, "main": self.server.commit, **self.server.refs}.get(revision, revision)
        if not (folder := {self.server.commit: self.server.root / repo, **self.server.other_commits}.get(commit)):
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*")) if file.is_file()}
        if route == "resolve":
            if "gated" in path:
                return self.answer(403, headers={"X-Error-Code": "GatedRepo"})
            return self.send(files, name, commit)
        entries = [describe(name, file, commit) for name, file in files.items()]
        info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(entries if route in ("tree", "paths-info") else info).encode())

    do_HEAD = do_POST = do_PUT = do_GET

    def send(self, files, name, commit):
        if name not in files:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        data, status = files[name].read_bytes(), 200
        headers = {"ETag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Repo-Commit": commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            data, status = data[int(span[1]) : int(span[2] or len(data)) + 1], 206
        if self.command == "GET":
            self.server.sent[name] = self.server.sent.get(name, 0) + len(data)
            if name in self.server.stalling:
                self.answer(status, data[: len(data) * 9 // 10], headers | {"Content-Length": len(data)})
                return self.rfile.read()  # until the client has gone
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
    """Its `env` points a command at it, with empty caches. `sent` counts the bytes of each file.

    `requests` lists every method and path. `hf upload` can add files to the top of a repository's main branch.

    `commit` is main's. `other_commits` gives others their folders, and `refs` maps branches and tags to them.
    `failures` lists the statuses to answer first, by method and route. A file in `stalling` stops at 90%.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.sent, server.commit = root / "repos", {}, "c" * 40
        server.other_commits = {}
        server.refs = {}
        server.requests = []
        server.lfs_objects = {}
        server.failures = {}
        server.stalling = set()
        server.env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(root / "downloads"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
            "RAPIDMOE_HOME": str(root / "home"),
        }
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
