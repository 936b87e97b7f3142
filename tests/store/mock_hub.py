"""A Hugging Face hub on loopback, with one repository, that fails where a test tells it to."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

MODEL = "acme/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.requests = {}, []
        # By (step, file), where a step is "list", "HEAD" or "GET". A fault is a status or a word.
        self.faults = {}
        self.tree = None  # The answer to the second kind of listing, which is a 404 by default.
        self.before_get = lambda name: None
        self.push({path.name: path.read_bytes() for path in folder.iterdir()})

    def push(self, files):
        self.main = f"{len(self.commits) + 1:040x}"
        self.files = self.commits[self.main] = files

    def __enter__(self):
        Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match self.path.partition("?")[0].replace(MODEL, "MODEL").split("/")[1:]:
            case ["api", "models", "MODEL", "revision", revision]:
                self.answer("list", None, revision)
            case ["api", "models", "MODEL"]:
                self.answer("list", None, "main")
            case ["api", "models", "MODEL", "tree", _] if self.server.tree:
                self.send(200, body=self.server.tree)
            case ["MODEL", "resolve", revision, name]:
                self.answer(self.command, name, revision)
            case _:
                self.server.requests.append(("other", self.path))
                self.send(404)

    do_HEAD = do_GET

    def answer(self, step, name, revision):
        hub = self.server
        hub.requests.append((step, name))
        fault = hub.faults.get((step, name))
        commit = hub.main if revision == "main" or fault == "other commit" else revision
        files = hub.commits[commit]
        if isinstance(fault, int):
            self.send(fault)
        elif fault == "hang up":
            self.connection.close()
        elif fault in ("GatedRepo", "EntryNotFound"):
            self.send(403 if fault == "GatedRepo" else 404, {"X-Error-Code": fault})
        elif isinstance(fault, bytes):
            self.send(200, body=fault)
        elif step == "list":
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            self.send(200, body=json.dumps({"id": MODEL, "sha": commit, "siblings": siblings}).encode())
        elif name not in files:
            self.send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            data = files[name]
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
            if step == "GET":
                hub.before_get(name)
            self.send(200, headers, data, cut=fault == "cut")

    def send(self, status, headers=None, body=b"", cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass
