"""Shares out the files that a process may have open, so that a low `ulimit -n` only slows it."""

import resource


def share_of_limit(wanted: int, parts: int) -> int:
    """`wanted`, unless that is more than one of so many parts of the limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if limit == resource.RLIM_INFINITY else max(1, min(wanted, limit // parts))
