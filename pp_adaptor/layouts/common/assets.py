"""Chooses the folder from which a target takes each asset, such as its tokenizer.

The assets may lie with the source, with an adapter that is merged in, or in the --config folder.
"""

from __future__ import annotations

import filecmp
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...formats.asset_names import (
    ASSET_KINDS,
    TOKENIZER_CONFIG,
    AssetKind,
    find_asset_kind,
    is_vocabulary,
)
from ...formats.json_file import read_json
from ...model.fingerprints import Fingerprints


@dataclass(frozen=True)
class Assets:
    """How a target's assets differ from those of its source."""

    borrowed: Mapping[str, Path] = field(default_factory=dict)
    """The files that come from another folder, by their names in the target."""
    displaced: frozenset[str] = frozenset()
    """The names of the source's files that make way for them."""
    fingerprints: Fingerprints = field(default_factory=dict)
    """The fingerprints of the borrowed files."""


@dataclass(frozen=True, eq=False)
class AssetFolder:
    """The files of one folder, by name. `title` names the folder in messages."""

    title: str
    files: Mapping[str, Path]

    def select_files(self, kind: AssetKind) -> dict[str, Path]:
        return {name: path for name, path in self.files.items() if find_asset_kind(name) == kind}

    def has_vocabulary(self) -> bool:
        return any(map(is_vocabulary, self.files))

    def has_inline_template(self) -> bool:
        """Older tokenizers keep their chat template inside their config."""
        return bool(read_asset(self.files, TOKENIZER_CONFIG).get("chat_template"))

    def has_equal_file(self, name: str, path: Path) -> bool:
        return name in self.files and filecmp.cmp(self.files[name], path, shallow=False)


def read_asset(files: Mapping[str, Path], name: str) -> dict[str, Any]:
    """A JSON file that is missing or unreadable counts as empty, since no weight depends on it."""
    if name not in files:
        return {}
    try:
        return read_json(files[name])
    except (InputError, OSError):
        return {}


def choose_folders(folders: Sequence[AssetFolder]) -> dict[AssetKind, AssetFolder]:
    """All the files of a kind come from one folder. Earlier folders are preferred."""
    choices: dict[AssetKind, AssetFolder] = {}
    for kind in ASSET_KINDS:
        holders = [folder for folder in folders if folder.select_files(kind)]
        if kind == "tokenizer":
            holders = [folder for folder in holders if folder.has_vocabulary()] or holders
        if kind == "chat template" and "tokenizer" in choices:
            holders = [f for f in folders if _has_template_for(f, choices["tokenizer"])]
        if holders:
            choices[kind] = holders[0]
    return choices


def _has_template_for(folder: AssetFolder, tokenizer: AssetFolder) -> bool:
    """A template names special tokens, so that of another tokenizer is of no use."""
    has_template_file = bool(folder.select_files("chat template"))
    if folder is tokenizer:
        return has_template_file or folder.has_inline_template()
    if not has_template_file:
        return False
    return not folder.has_vocabulary() or _have_same_vocabulary(folder, tokenizer)


def _have_same_vocabulary(first: AssetFolder, second: AssetFolder) -> bool:
    for name, path in first.files.items():
        if is_vocabulary(name) and second.has_equal_file(name, path):
            return True
    # Saving a tokenizer again changes its files' bytes, but not its tokens.
    tokens = _read_tokens(first)
    return bool(tokens) and tokens == _read_tokens(second)


def _read_tokens(folder: AssetFolder) -> object:
    model = read_asset(folder.files, "tokenizer.json").get("model")
    if isinstance(model, dict):
        return model.get("vocab")
    return read_asset(folder.files, "vocab.json")
