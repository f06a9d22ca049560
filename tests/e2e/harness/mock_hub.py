"""A Hugging Face hub on loopback, with a second server for large files as the real one has."""

import collections
import hashlib
import http.server
import json
import os
import threading
import time
import urllib.parse

REPOSITORY = "owner/model"
COMMIT = "0123456789abcdef0123456789abcdef01234567"
PAGE_ENTRIES = 3

Request = collections.namedtuple("Request", "server path headers time")


def _is_large(path):
    return path.endswith((".gguf", ".safetensors"))


def describe(path, data):
    """The file's entry in the hub's list."""
    git_hash = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"type": "file", "path": path, "size": len(data), "oid": git_hash}
    if _is_large(path):
        entry |= {"oid": "0" * 40, "lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)}}
    return entry


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, length=None):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server.hub, urllib.parse.urlsplit(self.path)
        path = urllib.parse.unquote(url.path)
        hub.requests.append(Request(self.server.role, path, self.headers, time.monotonic()))
        name = path.removeprefix(f"/{REPOSITORY}/resolve/{hub.commit}/")
        if hub.refusals.get(self.server.role):
            self.reply(429, headers=hub.refusals[self.server.role].pop(0))
        elif self.server.role == "storage":
            self.send_file(hub, name)
        elif path == f"/api/models/{REPOSITORY}/revision/main":
            self.reply(200, json.dumps({"sha": hub.commit}).encode())
        elif path == f"/api/models/{REPOSITORY}/tree/{hub.commit if hub.lists_commits else 'main'}":
            self.send_page(hub, path, int(dict(urllib.parse.parse_qsl(url.query)).get("cursor", 0)))
        elif name not in hub.files:
            self.reply(401, headers={"X-Error-Message": "Invalid username or password."})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        elif _is_large(name):
            self.reply(302, headers={"Location": hub.storage_url + url.path})
        elif url.query:
            self.send_file(hub, name)
        else:
            self.reply(307, headers={"Location": url.path + "?cached"})

    def send_page(self, hub, path, start):
        entries = [{"type": "directory", "path": "docs"}]
        entries += [describe(name, data) | hub.misstated.get(name, {}) for name, data in hub.files.items()]
        end = start + PAGE_ENTRIES
        link = {"Link": f'<{hub.url}{path}?cursor={end}>; rel="next"'} if end < len(entries) else {}
        self.reply(200, json.dumps(entries[start:end]).encode(), link)

    def send_file(self, hub, name):
        fault = hub.faults.pop(0) if hub.faults and _is_large(name) else None
        data, status, headers = hub.files[name], 200, {}
        if self.headers["Range"] and fault != "no_ranges":
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            start, end = int(first), min(int(last or len(data)) + 1, len(data))
            headers = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
            data, status = data[start:end], 206
        if isinstance(fault, int):
            self.reply(fault)
        elif fault in ("cut", "stall"):
            self.reply(status, data[: len(data) // 2], headers, length=len(data))
        elif fault == "silent":
            hub.closing.wait(60)
        else:
            self.reply(status, {"corrupt": data[::-1], "long": data + b"!"}.get(fault, data), headers)
        if fault == "stall":
            hub.closing.wait(60)


class MockHub:
    """Serves `files` as REPOSITORY.

    Each request for a large file's data takes the next of `faults`: an HTTP status, "cut" or "stall" (half
    way), "silent", "corrupt", "long" or "no_ranges". With a `token` the model is gated. `misstated` replaces
    fields in the list of files. Without `lists_commits` it is a mirror that lists only the branch.
    `refusals` lists, for "hub" or "storage", the headers with which its next requests get the status 429.
    """

    def __init__(self):
        self.files, self.misstated, self.faults, self.requests = {}, {}, [], []
        self.commit, self.token, self.lists_commits = COMMIT, None, True
        self.refusals = {}
        self.closing = threading.Event()
        self._servers = []
        self.url, self.storage_url = self._start("hub"), self._start("storage")

    def _start(self, role):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.hub, server.role = self, role
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self._servers.append(server)
        return f"http://127.0.0.1:{server.server_port}"

    def environment(self, folder):
        """The variables that lead a client here, and to a cache of its own in `folder`/home."""
        ours = ("HF_", "HUGGING", "TRANSFORMERS_")
        unset = [name for name in os.environ if name.startswith(ours) or name.lower().endswith("_proxy")]
        return dict.fromkeys(unset) | {"HF_HOME": folder / "home", "HF_ENDPOINT": self.url + "/"}

    def downloads(self):
        return [request for request in self.requests if request.server == "storage"]

    def close(self):
        self.closing.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()
