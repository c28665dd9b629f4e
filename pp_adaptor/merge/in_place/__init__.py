"""Writes a target *in place*, where a finished folder cannot be renamed to the target's name.

This applies to a bucket (`bucket.py`), and to a file system that mounts one (`mount.py`). Three
things then keep an unfinished target from being taken for a checkpoint:

1. Until all its files are written, the target holds a *mark* file, and pp-adapt refuses to read it.
   The mark is written first, and lists the files, so that the next run recognises them as its own.
2. The files that a loader looks for first appear last (`file_order.py`).
3. In a bucket nothing at all appears until the server has every byte.

A *lease* (`lease.py`) replaces the file lock. Files that are in the way are never overwritten.
"""
