"""Checks files against their manifest, and against Paddle's own loader."""

from __future__ import annotations

import warnings

from ..errors import InputError
from ..formats.manifest import MANIFEST, crc32_of, read_manifest
from ..formats.paddle_file import read_saved
from ..layouts.common.source import Source
from .findings import Findings

_PICKLES = (".pdparams", ".pdopt", ".distcp", ".metadata")


def check_manifest(source: Source, findings: Findings) -> None:
    if MANIFEST not in source.files:
        findings.accept(f"{source} has no manifest, so no sizes or checksums to compare with")
        return
    manifest = read_manifest(source.files[MANIFEST])
    faults = manifest.faults(source.files)
    for name, record in manifest.files.items():
        if name not in faults and record.crc32 and name in source.files:
            findings.bytes += record.size
            if (found := crc32_of(source.files[name])) != record.crc32:
                faults[name] = f"its CRC-32 is {found}, but {record.crc32} was written"
    if not any(record.crc32 for record in manifest.files.values()):
        findings.accept("the manifest has sizes but no checksums: --checksum records them")
    for name, fault in faults.items():
        findings.differ(f"{source.locate(name)}: {fault}")


def open_with_paddle(source: Source, findings: Findings) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import paddle
    except ImportError:
        raise InputError(
            "--paddle needs Paddle\nInstall paddlepaddle, or pp-adapt[paddle]."
        ) from None
    names = [name for name in source.files if name.endswith(_PICKLES) or name == source.lone_file]
    paths = [source.files[name] for name in names if not name.endswith(".safetensors")]
    for path in paths:
        read_saved(
            path
        )  # Paddle's loader calls whatever a file names, so the allow-list goes first.
        try:
            paddle.load(str(path))
        except Exception as error:
            findings.differ(f"{path}: paddle.load fails: {error}")
    findings.accept(f"Paddle {paddle.__version__} opened {len(paths)} files")
