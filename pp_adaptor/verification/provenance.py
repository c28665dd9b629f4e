"""Tells whether pp-adapt wrote a target, and whether from the source that it is compared with.

Each target has a manifest, which records its source's layout and degrees. Newer manifests also
record the names and sizes of the source's files.
"""

from __future__ import annotations

from ..extract import Extraction
from ..formats.manifest import MANIFEST, Manifest, read_manifest
from ..layouts.common.source import Source


def find_conversion(source: Extraction, target: Source) -> Manifest | None:
    """Returns the target's manifest, if it describes a conversion of this very source.

    A target is also compared with earlier links of a chain of conversions, and with a job's own
    saves. It must have the same state as those, but need not have their side files, settings or
    pipeline cuts.
    """
    if MANIFEST not in target.files:
        return None
    manifest = read_manifest(target.files[MANIFEST])
    if target.lone_file and target.lone_file not in manifest.files:
        return None  # The manifest lies beside the file, but is another conversion's.
    if manifest == source.manifest:  # The target is a plain copy of the source.
        return None
    if not _was_made_from(manifest, source):
        return None
    return manifest


def _was_made_from(manifest: Manifest, source: Extraction) -> bool:
    """Tells whether the manifest describes this source's files. Their path may have changed."""
    if manifest.source.get("layout") != source.job.layout:
        return False
    recorded_sizes = manifest.source_files
    if recorded_sizes is None:
        return manifest.source.get("degrees") == source.job.degrees.as_dict()
    if MANIFEST in recorded_sizes and MANIFEST not in source.storage.files:
        return False  # The real source was itself converted, and this one was not.
    for name in source.storage.tensor_files:
        if recorded_sizes.get(name) != source.storage.files[name].stat().st_size:
            return False
    return True
