"""The parts of the Hugging Face Hub's API that tuneship uses, for the real client to talk to."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_stand_in"
ROUTE = re.compile(r"/(?:api/models/)?(?P<repo>[^/]+/[^/]+)(?:/(?P<verb>[\w-]+)/?(?P<rest>.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.private, self.lock = {}, {}, threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def commit(self, repo, title, files):
        history = self.commits.setdefault(repo, [])
        id = hashlib.sha1(f"{repo}{len(history)}".encode()).hexdigest()
        history.append({"id": id, "title": title, "files": files})
        return id


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, status, content, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _create(self, asked):
        repo = f"{asked['organization']}/{asked['name']}"
        if not (exists := repo in self.server.commits):
            self.server.commit(repo, "initial commit", {})
            self.server.private[repo] = asked.get("private") or asked.get("visibility") == "private"
        self._reply(409 if exists else 200, {"url": f"{self.server.url}/{repo}"})

    def _commit(self, repo, head, body):
        header, *operations = (json.loads(line) for line in body.splitlines())
        if header["value"].get("parentCommit", head["id"]) != head["id"]:
            return self._reply(412, {"error": "A commit has happened since."})
        files = dict(head["files"])
        for operation in operations:
            if operation["key"] == "deletedFile":
                del files[operation["value"]["path"]]
            else:
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
        id = self.server.commit(repo, header["value"]["summary"], files)
        url = f"{self.server.url}/{repo}/commit/{id}"
        return self._reply(200, {"commitOid": id, "commitUrl": url})

    def _route(self, path, body):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._reply(401, {"error": "Invalid credentials"})
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path == "/api/validate-yaml":
            return self._reply(200, {})
        repo, verb, rest = ROUTE.fullmatch(path).groups()
        if not (history := self.server.commits.get(repo)):
            return self._reply(404, {}, X_Error_Code="RepoNotFound")
        head = history[-1]
        if verb == "commit":
            return self._commit(repo, head, body)
        if verb == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self._reply(200, {"files": [one | plain for one in json.loads(body)["files"]]})
        if verb == "commits":
            facts = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
            listed = [facts | {"id": one["id"], "title": one["title"]} for one in history]
            return self._reply(200, listed[::-1])
        if verb == "resolve":
            revision, _, name = rest.partition("/")
            content = next(one for one in history if one["id"] == revision)["files"][name]
            tag = hashlib.sha1(content).hexdigest()
            return self._reply(200, content, ETag=f'"{tag}"', X_Repo_Commit=revision)
        if verb == "tree":
            listed = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(held),
                    "oid": hashlib.sha1(held).hexdigest(),
                }
                for name, held in head["files"].items()
            ]
            return self._reply(200, listed)
        siblings = [{"rfilename": name} for name in head["files"]]
        return self._reply(200, {"id": repo, "sha": head["id"], "siblings": siblings})

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            self._route(unquote(urlsplit(self.path).path), body)

    do_HEAD = do_POST = do_GET
