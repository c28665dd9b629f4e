"""Tells whether pp-adapt wrote a target, and whether from the source that it is compared with.

Each target has a manifest, pp-adapt.json, which records its source's layout (checkpoint format) and
parallel degrees. Newer manifests also record the names and sizes of the source's files.

An `Extraction` is a checkpoint that has been read. A `Source` is just the files of any checkpoint,
even a target, and an extraction has its own in `storage`.
"""

from __future__ import annotations

from ..extract import Extraction
from ..formats.manifest import MANIFEST, Manifest, read_manifest
from ..layouts.common.source import Source


def find_conversion(source: Extraction, target: Source) -> Manifest | None:
    """Returns the target's manifest, if it describes a conversion of this very source.

    It returns None if, say, C is compared with A after converting A to B to C, or a target with a
    job's own save. The tensors must then still agree, but the target need not have the other
    checkpoint's tokenizer files, settings or pipeline cuts.
    """
    if MANIFEST not in target.files:
        return None
    manifest = read_manifest(target.files[MANIFEST])
    # `lone_file` is set if the target is one file, and not a folder.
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
    if recorded_sizes is None:  # An older manifest has only the degrees to go by.
        return manifest.source.get("degrees") == source.job.degrees.as_dict()
    if MANIFEST in recorded_sizes and MANIFEST not in source.storage.files:
        return False  # The recorded source had a manifest of its own, and this source has none.
    for name in source.storage.tensor_files:
        if recorded_sizes.get(name) != source.storage.files[name].stat().st_size:
            return False
    return True
