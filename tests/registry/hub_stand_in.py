"""The parts of the Hugging Face Hub's API that tuneship uses, for the real client to talk to.

With `use_lfs`, weights are large files, as on the Hub. Xet's protocol is not served.
"""

import base64
import hashlib
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_stand_in"
DATE = "2026-01-01T00:00:00.000Z"
ROUTE = re.compile(r"/(?:api/models/)?(?P<repo>[^/]+/[^/]+)(?:/(?P<verb>[\w-]+)/?(?P<rest>.*))?")


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.private, self.lock = {}, {}, threading.Lock()
        self.branches = {}  # by repo and name: a list of commits
        self.large = {}  # by sha256: the content of each large file that is stored
        self.pointers = set()  # the sha256 of each file that was ever stored as a large file
        self.hidden = set()  # repos that exist, and that the token may not see
        self.use_lfs = False  # needs the client's Xet to be off
        self.refused = {}  # by the verb of a route: the status to answer with
        self.url = f"http://127.0.0.1:{self.server_port}"

    def commit(self, repo, title, files, branch="main"):
        history = self.commits.setdefault(repo, [])
        history = history if branch == "main" else self.branches[repo, branch]
        id = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        history.append({"id": id, "title": title, "files": files})
        return id

    def files(self, repo):
        return self.commits[repo][-1]["files"]

    def edit(self, repo, changes):
        """A user's own commit. None deletes a file."""
        files = (self.files(repo) if repo in self.commits else {}) | changes
        return self.commit(repo, "Edit", {k: v for k, v in files.items() if v is not None})

    def squash(self, repo):
        self.commit(repo, "Super-squash branch 'main'", self.commits.pop(repo)[-1]["files"])

    def at(self, repo, revision):
        branches = {name: one for (of, name), one in self.branches.items() if of == repo}
        branches["main"] = self.commits[repo]
        if revision in branches:
            return branches[revision][-1]
        return next(one for all in branches.values() for one in all if one["id"] == revision)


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

    def _commit(self, repo, branch, body):
        head = self.server.at(repo, branch)
        header, *operations = (json.loads(line) for line in body.splitlines())
        if header["value"].get("parentCommit", head["id"]) != head["id"]:
            return self._reply(412, {"error": "A commit has happened since."})
        files = dict(head["files"])
        for operation in operations:
            if operation["key"] == "deletedFile":
                del files[operation["value"]["path"]]
            elif operation["key"] == "lfsFile":
                files[operation["value"]["path"]] = self.server.large[operation["value"]["oid"]]
            else:
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
        id = self.server.commit(repo, header["value"]["summary"], files, branch)
        url = f"{self.server.url}/{repo}/commit/{id}"
        return self._reply(200, {"commitOid": id, "commitUrl": url})

    def _lfs_batch(self, asked):
        for one in asked["objects"]:
            if one["oid"] not in self.server.large:
                one["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{one['oid']}"}}
        self._reply(200, {"transfer": "basic", "objects": asked["objects"]})

    def _preupload(self, asked):
        for one in asked["files"]:
            large = self.server.use_lfs and one["path"].endswith(".safetensors")
            one |= {"uploadMode": "lfs" if large else "regular", "shouldIgnore": False}
        self._reply(200, asked)

    def _resolve(self, commit, name):
        content = commit["files"].get(name)
        deleted = self.server.pointers - self.server.large.keys()
        if content is None or sha256(content) in deleted:
            return self._reply(404, {}, X_Error_Code="EntryNotFound")
        tag = hashlib.sha1(content).hexdigest()
        return self._reply(200, content, ETag=f'"{tag}"', X_Repo_Commit=commit["id"])

    def _tree(self, commit):
        listed = []
        for name, held in commit["files"].items():
            oid = hashlib.sha1(held).hexdigest()
            listed.append({"type": "file", "path": name, "size": len(held), "oid": oid})
            if sha256(held) in self.server.pointers:
                listed[-1]["lfs"] = {"oid": sha256(held), "size": len(held), "pointerSize": 130}
        self._reply(200, listed)

    def _route(self, path, body):
        if path.startswith("/lfs/"):
            if "lfs" in self.server.refused:
                return self._reply(self.server.refused["lfs"], {})
            self.server.large[sha256(body)] = body
            self.server.pointers.add(sha256(body))
            return self._reply(200, {})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._reply(401, {"error": "Invalid credentials"})
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path == "/api/validate-yaml":
            return self._reply(200, {})
        if path.endswith("/info/lfs/objects/batch"):
            return self._lfs_batch(json.loads(body))
        repo, verb, rest = ROUTE.fullmatch(path).groups()
        if repo in self.server.hidden or not (history := self.server.commits.get(repo)):
            return self._reply(404, {}, X_Error_Code="RepoNotFound")
        if verb in self.server.refused:
            return self._reply(self.server.refused[verb], {})
        head = history[-1]
        revision, _, name = (rest or "").partition("/")
        if verb == "commit":
            return self._commit(repo, revision, body)
        if verb == "preupload":
            return self._preupload(json.loads(body))
        if verb == "commits":
            facts = {"authors": [], "date": DATE, "message": ""}
            listed = [facts | {"id": one["id"], "title": one["title"]} for one in history]
            return self._reply(200, listed[::-1])
        if verb == "resolve":
            return self._resolve(self.server.at(repo, revision), name)
        if verb == "tree":
            return self._tree(self.server.at(repo, revision))
        if verb == "lfs-files":
            listed = [
                {
                    "fileOid": oid,
                    "oid": oid[:40],
                    "filename": "",
                    "pushedAt": DATE,
                    "size": len(held),
                }
                for oid, held in self.server.large.items()
            ]
            return self._reply(200, listed)
        if verb == "branch":
            self.server.branches.setdefault((repo, revision), list(history))
            return self._reply(200, {})
        if verb == "refs":
            listed = [
                {"name": name, "ref": f"refs/heads/{name}", "targetCommit": commits[-1]["id"]}
                for (of, name), commits in self.server.branches.items()
                if of == repo
            ]
            return self._reply(200, {"branches": listed, "converts": [], "tags": []})
        siblings = [{"rfilename": name} for name in head["files"]]
        return self._reply(200, {"id": repo, "sha": head["id"], "siblings": siblings})

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            self._route(unquote(urlsplit(self.path).path), body)

    do_HEAD = do_POST = do_PUT = do_GET
