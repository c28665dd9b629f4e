"""This module says how many CPUs and open files the process may use.

A low `ulimit -n` must only slow a conversion down, so whatever keeps files open takes only
a share of that limit.
"""

import os
import resource


def cap_by_file_limit(count: int, divisor: int) -> int:
    """Returns `count`, but at most the limit on open files divided by `divisor`, and at least 1."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return count
    return max(1, min(count, limit // divisor))


def count_usable_cpus() -> int:
    """Returns how many CPUs the process may run on, which may be fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
