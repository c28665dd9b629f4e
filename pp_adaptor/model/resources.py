"""The CPUs and the open files that a process may use. A low `ulimit -n` must only slow it."""

import os
import resource


def share_of_limit(wanted: int, parts: int) -> int:
    """`wanted`, unless that is more than one of so many parts of the limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return wanted if limit == resource.RLIM_INFINITY else max(1, min(wanted, limit // parts))


def usable_cpus() -> int:
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return found or 1
