"""Converts a job's checkpoint, and has Paddle's trainer go on from it."""

from dataclasses import replace

import pp_adaptor
from tests.rig.native import assert_like_native, assert_resumes, native


def convert(source, target, path, **flags):
    """Names only the target's degrees: the source's are to be read from its files."""
    for degree in ("pp", "vp", "mp", "sharding", "sharding_kind"):
        if getattr(source, degree) != getattr(target, degree):
            flags.setdefault(f"dst_{degree}", getattr(target, degree))
    if target.segment != "layer":
        flags.setdefault("segment_method", target.segment)
    return pp_adaptor.adapt(native(source)[0], path, **flags)


def assert_exact(source, changes, path, rtol=5e-6, **flags):
    """Converts a job's checkpoint, and has the trainer, a native save and verify judge it."""
    target = replace(source, **changes)
    report = convert(source, target, path, **flags)
    assert_resumes(source, target, path, rtol=rtol)
    assert_like_native(source, target, path)
    hints = {k: v for k, v in flags.items() if k in ("names", "shared_at", "name_steps")}
    assert pp_adaptor.verify(native(source)[0], path, **hints).differences == []
    return report
