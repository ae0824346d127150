"""A stand-in for ModelScope: the two requests that its client makes to download a model, as its source has them."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class ModelScopeServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.models = {}  # owner/name: {path: content}
        self.withheld = set()  # paths that are listed and then refused
        self.requests, self.sent = [], []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        route = re.fullmatch(r"/api/v1/models/([^/]+/[^/]+)/repo(/files)?", url.path)
        files = self.server.models.get(route[1]) if route and query.get("Revision") == "master" else None
        if files and route[2]:
            entries = [
                {"Path": path, "Type": "blob", "Size": len(content), "Sha256": hashlib.sha256(content).hexdigest()}
                for path, content in files.items()
            ]
            self.answer(200, json.dumps({"Code": 200, "Data": {"Files": entries}}).encode())
        elif files and (path := query.get("FilePath")) in files.keys() - self.server.withheld:
            self.server.sent.append(path)
            self.answer(200, files[path])
        else:
            self.answer(404, json.dumps({"Message": "record not found"}).encode())

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
