"""A pipe handler: handler = { type = "pipe", command = ["python3", "pipe_handler.py"] }."""

import json
import sys
from typing import Any


def handle(message: dict[str, Any]) -> dict[str, str]:
    try:
        address = json.loads(message["value"])["to"]
    except (KeyError, TypeError, ValueError) as error:
        return {"outcome": "reject", "error": f"not an email: {error}"}
    try:
        sys.stderr.write(f"sent to {address}\n")  # The work goes here.
    except OSError as error:
        return {"outcome": "retry", "after": "30s", "error": str(error)}
    return {"outcome": "done"}


for line in sys.stdin.buffer:
    message = json.loads(line)
    # Without the flush the reply would stay in Python's buffer until the call times out.
    print(json.dumps({"id": message["id"], **handle(message)}), flush=True)
