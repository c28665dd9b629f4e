"""Tells whether pp-adapt wrote a target, and whether from the source that it is compared with."""

from __future__ import annotations

from ..extract import Extraction
from ..formats.manifest import MANIFEST, Manifest, read_manifest
from ..layouts.common.source import Source


def find_conversion(source: Extraction, target: Source) -> Manifest | None:
    """Returns the target's manifest, if it describes a conversion of this very source.

    A target is also compared with earlier links of a chain of conversions, and with a job's own
    saves. It owes those the same state, but not their side files, settings or cuts.
    The source is known by its files and not by its path, since it may have been moved.
    """
    if MANIFEST not in target.files:
        return None
    manifest = read_manifest(target.files[MANIFEST])
    if target.lone_file and target.lone_file not in manifest.files:
        return None
    if manifest == source.manifest:  # The target is a plain copy of the source.
        return None
    if manifest.source.get("layout") != source.job.layout:
        return None
    if manifest.source_files is None:
        has_same_degrees = manifest.source.get("degrees") == source.job.degrees.as_dict()
        return manifest if has_same_degrees else None
    if (MANIFEST in manifest.source_files) and MANIFEST not in source.storage.files:
        return None
    for name in source.storage.tensor_files:
        if manifest.source_files.get(name) != source.storage.files[name].stat().st_size:
            return None
    return manifest
