"""A second opinion on a conversion.

It shares the file readers and the family data with the converter, and nothing of `segment/` or
`changes/`. Each rule is stated again here, in NumPy. `pair.py` compares a target with its source,
`alone.py` checks one checkpoint, and `ranks.py` checks weights that were cut for serving.
"""
