"""A second opinion on a conversion.

It shares the file readers and the descriptions of architectures with the converter, but nothing of
`segment/` or `changes/`, which compute a conversion. Each of their rules is stated again here, in
NumPy, so that a mistake is not shared. `pair.py` compares a target with its source, `alone.py`
checks one checkpoint, and `ranks.py` checks weights that were cut for serving.
"""
