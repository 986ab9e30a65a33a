"""A Hugging Face Hub on loopback, with just the routes that a download uses."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

API = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(/(?P<route>revision|tree)/(?P<revision>[^/]+))?")
FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/(?P<route>resolve)/(?P<revision>[^/]+)/(?P<file>.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # by name, then by revision: the commit and its files
        self.gated = {}  # by name: the status that its files are refused with
        self.outage = None  # a status to answer everything with
        self.requests, self.downloads = [], []
        self.part_bytes = 0  # sent for requests that name a range

    def publish(self, name, folder, revision="main"):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.repositories.setdefault(name, {}).update({revision: (commit, files), commit: (commit, files)})
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        match = API.fullmatch(path) or FILE.fullmatch(path)
        if hub.outage or not match:
            return self.answer(hub.outage or 404)
        if match["name"] not in hub.repositories:
            return self.answer(401)  # the Hub does not tell a missing repository from a private one
        if not (found := hub.repositories[match["name"]].get(match["revision"] or "main")):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        oids = {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}
        if match["route"] == "tree":
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": oids[file]} for file in files]
            return self.answer(200, body=json.dumps(tree).encode())
        if match["route"] != "resolve":
            info = {"id": match["name"], "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.answer(200, body=json.dumps(info).encode())
        if status := hub.gated.get(match["name"]):
            return self.answer(status, {"X-Error-Code": "GatedRepo"})
        if (file := match["file"]) not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            part = files[file][int(wanted[1]) : int(wanted[2]) + 1]
            hub.part_bytes += len(part)
            return self.answer(206, body=part)
        if self.command == "GET":
            hub.downloads.append(file)
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{oids[file]}"'}, files[file])

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        """Keeps the requests off stderr."""
