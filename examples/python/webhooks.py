"""A pipe handler that sends each message to its tenant's URL; see docs/tenants.md."""

import json
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

URLS: dict[str, str] = json.loads(Path("customers.json").read_bytes())


def send(message: dict[str, Any]) -> dict[str, Any]:
    if message["tenant"] not in URLS or message.get("value") is None:
        return {"outcome": "reject", "error": "no such customer, or no text to send"}
    url = urlsplit(URLS[message["tenant"]])
    server = (HTTPSConnection if url.scheme == "https" else HTTPConnection)(url.netloc, timeout=10)
    target = url._replace(scheme="", netloc="").geturl()
    headers = {"Content-Type": "application/json", "Webhook-Id": message["id"]}
    try:
        server.request("POST", target, message["value"].encode(), headers)
        response = server.getresponse()
    except (OSError, HTTPException) as error:
        return {"outcome": "retry", "error": str(error)}
    finally:
        server.close()
    if 200 <= response.status < 300:
        return {"outcome": "done"}
    wait = response.getheader("Retry-After", "")
    return {
        "outcome": {429: "busy", 503: "busy", 410: "reject"}.get(response.status, "retry"),
        "after": int(wait) if wait.isdecimal() else None,
        "error": f"HTTP {response.status}",
    }


for line in sys.stdin.buffer:
    message = json.loads(line)
    print(json.dumps({"id": message["id"], **send(message)}), flush=True)
