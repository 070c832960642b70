"""A stand-in for the Hugging Face hub, behind its own client. No socket is opened."""

import re
from hashlib import sha1
from pathlib import Path

import httpx2


class Hub:
    def __init__(self):
        self.commits = {}  # (repository, commit) to its files
        self.heads = {}
        self.status = None  # if set, every request gets it
        self.is_mirror = False  # whether a missing file gets a bare 404

    def push(self, repository, folder):
        """Make the folder's files the repository's main branch. Returns the commit."""
        commit = sha1(f"{repository}{len(self.commits)}".encode()).hexdigest()
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        self.commits[repository, commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        self.heads[repository] = commit
        return commit

    def client(self):
        return httpx2.Client(transport=httpx2.MockTransport(self._answer), follow_redirects=True)

    def _answer(self, request):
        if self.status:
            return httpx2.Response(self.status)
        route = r"/(?:api/models/)?([^/]+/[^/]+)(?:/(resolve|revision|tree)/([^/]+)(?:/(.*))?)?"
        repository, action, revision, filename = re.fullmatch(route, request.url.path).groups()
        if repository not in self.heads:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        commit = self.heads[repository] if revision in (None, "main") else revision
        if (repository, commit) not in self.commits:
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        files, headers = self.commits[repository, commit], {"X-Repo-Commit": commit}
        if action == "tree" and not filename:
            entries = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
            return httpx2.Response(200, json=entries)
        if action in (None, "revision"):
            siblings = [{"rfilename": name} for name in files]
            return httpx2.Response(200, json={"id": repository, "sha": commit, "siblings": siblings})
        if filename not in files:
            return httpx2.Response(404, headers={} if self.is_mirror else headers | {"X-Error-Code": "EntryNotFound"})
        headers |= {"ETag": sha1(files[filename]).hexdigest(), "Content-Length": str(len(files[filename]))}
        return httpx2.Response(200, headers=headers, content=files[filename] if request.method == "GET" else b"")
