"""All access to storage goes through this package, whether to a local disk or to a bucket.

A *location* is a local `Path` or a `Url`. A `Url` has the methods of Path that pp-adapt uses, and
`locations.py` has functions for the other operations on both. A `Url` cannot be passed to `os` or
`open`, so code that handles only local paths fails at once, and mypy finds it.
"""
