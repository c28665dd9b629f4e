"""Answers one request a line. Importing a peer library takes longer than most uses of it."""

import gc
import json
import os
import sys


def serve(handle):
    """Answers each line of JSON on stdin with {"result": ...} or {"error": "..."}."""
    # The libraries collect garbage as they load a checkpoint. Visiting every imported object takes
    # a forked rank longer than its training does, since it must copy their pages.
    gc.freeze()
    os.register_at_fork(after_in_child=gc.freeze)
    # The libraries print, so the answers get stdout to themselves.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        for line in sys.stdin:
            try:
                answer = {"result": handle(json.loads(line))}
            except (Exception, SystemExit) as error:
                answer = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(answer), file=answers, flush=True)
