"""Answers one request a line. Importing a peer library takes longer than most uses of it."""

import json
import os
import sys


def serve(handle):
    """Answers each line of JSON on stdin with {"result": ...} or {"error": "..."}."""
    # The libraries print, so the answers get stdout to themselves.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        for line in sys.stdin:
            try:
                answer = {"result": handle(json.loads(line))}
            except (Exception, SystemExit) as error:
                answer = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(answer), file=answers, flush=True)
