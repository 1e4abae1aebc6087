"""Batches over HTTP: handler = { type = "http", url = "http://127.0.0.1:8000/", batch = 100 }."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


def handle(message: dict[str, Any]) -> dict[str, str]:
    try:
        address = json.loads(message["value"])["to"]
    except (KeyError, TypeError, ValueError) as error:
        return {"outcome": "reject", "error": f"not an email: {error}"}
    sys.stderr.write(f"sent to {address}\n")  # The work goes here.
    return {"outcome": "done"}


class Batches(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps([{"id": m["id"], **handle(m)} for m in messages]).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer.request_queue_size = 128  # Room for `concurrency` connections at once.
ThreadingHTTPServer(("127.0.0.1", int(os.environ.get("PORT", "8000"))), Batches).serve_forever()
