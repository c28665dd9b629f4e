"""Starts Python programs by forking a *warm* interpreter, which has already done their imports.

Importing Paddle takes far longer than most tests' work. A forked program still has a process, a
session, an environment and descriptors of its own. A *cold* start is an ordinary one.
"""
