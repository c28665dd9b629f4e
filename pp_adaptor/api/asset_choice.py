"""Finds the folders that hold a conversion's assets, and tells the user which files stay behind."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import some
from ..extract import Extraction
from ..families.catalog import family_of
from ..formats.asset_names import ASSET_KINDS, TEMPLATE_FOLDER, AssetKind, find_asset_kind
from ..formats.file_kinds import is_companion
from ..layouts.common.assets import AssetFolder, Assets, choose_folders
from ..layouts.common.model_type import LORA_CONFIG
from ..layouts.common.side_files import CONFIG
from ..layouts.common.source import Source
from ..model.fingerprints import take_fingerprints
from ..model.notes import Notes
from ..paths import AnyPath, absolute
from ..text import is_plain_text

Choices = Mapping[AssetKind, AssetFolder]


def choose_assets(
    base: Extraction, adapter: Extraction | None, is_export: bool, notes: Notes
) -> Assets:
    """An adapter's assets come first, then the source's, then for an export those of --config."""
    source_folder = AssetFolder("the source", base.storage.list_side_files())
    config_folder = _read_config_folder(base, notes)
    folders = [source_folder]
    if adapter:
        folders.insert(0, AssetFolder("the adapter", adapter.storage.list_side_files()))
    if is_export:
        folders.append(config_folder)
    choices = choose_folders(folders)

    for folder in folders:
        _note_unused_assets(folder, choices, folder is config_folder, notes)
    if not is_export:
        names = [name for name in config_folder.files if find_asset_kind(name) not in choices]
        _note_left_behind(names, config_folder.title, "only an export takes them", notes)

    borrowed: dict[str, Path] = {}
    displaced: set[str] = set()
    for kind in ASSET_KINDS:
        if choices.get(kind) is not source_folder:
            displaced.update(source_folder.select_files(kind))
            borrowed.update(choices[kind].select_files(kind) if kind in choices else {})
    return Assets(borrowed, frozenset(displaced), take_fingerprints(borrowed.values()))


def note_assets_of_one_file(base: Extraction, adapter: Extraction | None, notes: Notes) -> None:
    """A target that is one file takes no assets. The layout names those of the source itself."""
    folders = [_read_config_folder(base, Notes())]
    if adapter:
        folders.append(AssetFolder("the adapter", adapter.storage.list_side_files()))
    for folder in folders:
        names = filter(find_asset_kind, folder.files)
        _note_left_behind(names, folder.title, "the target is one file", notes)


def note_files_beside(
    source: Source, assets: Assets, is_one_file: bool, wants_optimizer: bool, notes: Notes
) -> None:
    """A checkpoint that is named by its weights file comes without the rest of its folder."""
    if not source.lone_file:
        return
    folder = source.roots[0].parent
    names = set(_list_names(folder))
    left_names = []
    for name in sorted(names):
        if name in source.files:
            is_left = is_one_file and name in (CONFIG, LORA_CONFIG)
        elif find_asset_kind(name):
            is_left = assets.borrowed.get(name) != folder / name
        else:
            is_left = wants_optimizer and _is_training_state(name, names)
        if is_left:
            left_names.append(name)
    reason = "the target is one file" if is_one_file else "name the folder to take them along"
    _note_left_behind(left_names, f"the folder of {source.lone_file}", reason, notes)


def _is_training_state(name: str, neighbours: set[str]) -> bool:
    if name.endswith(".pdopt"):  # With weights of the same stem, it belongs to those.
        return f"{name.removesuffix('.pdopt')}.pdparams" not in neighbours
    return is_companion(name) and name.startswith(("scheduler", "scaler", "trainer_state"))


def _list_names(folder: Path) -> list[str]:
    """A folder that is missing, or that may be entered but not listed, gives no names."""
    with suppress(OSError):
        return sorted(filter(is_plain_text, os.listdir(folder)))
    return []


def _find_config_folder(config: AnyPath | None) -> Path | None:
    if not config:
        return None
    path = absolute(config)
    if path.is_dir():
        return path
    return path.parent if path.name == CONFIG else None


def _read_config_folder(base: Extraction, notes: Notes) -> AssetFolder:
    title = "the --config folder"
    folder = _find_config_folder(base.storage.hints.config)
    if folder is None:
        return AssetFolder(title, {})
    templates = [f"{TEMPLATE_FOLDER}/{name}" for name in _list_names(folder / TEMPLATE_FOLDER)]
    files = {}
    for name in [*_list_names(folder), *templates]:
        kind = find_asset_kind(name)
        if kind is None or (kind == "model code" and not _needs_model_code(base)):
            continue
        path = folder / name
        if os.path.isfile(path) and os.access(path, os.R_OK):
            files[name] = path
        else:
            notes.add_notice(f"{path} is left out: it is no file that this user can read")
    return AssetFolder(title, files)


def _needs_model_code(base: Extraction) -> bool:
    family = family_of(base.model, base.job)
    form = family.file.huggingface if family else None
    return bool(form and form.remote_code)


def _note_unused_assets(
    folder: AssetFolder, choices: Choices, is_fallback: bool, notes: Notes
) -> None:
    """A fallback is expected to go unused wherever the target has that kind of asset."""
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for kind in ASSET_KINDS:
        files = folder.select_files(kind)
        chosen = choices.get(kind)
        if chosen is None:
            names = list(files)
            if kind == "chat template" and not names and folder.has_inline_template():
                names = ["the chat template in tokenizer_config.json"]
            names_by_reason["two tokenizers' files are never mixed"] += names
        elif chosen is not folder and not is_fallback:
            names = [name for name, path in files.items() if not chosen.has_equal_file(name, path)]
            reason = f"the target takes those of {chosen.title}"
            if kind == "tokenizer" and chosen.has_vocabulary() and not folder.has_vocabulary():
                reason = f"they have no vocabulary, so the tokenizer is that of {chosen.title}"
            names_by_reason[reason] += names
    for reason, names in names_by_reason.items():
        _note_left_behind(names, folder.title, reason, notes)


def _note_left_behind(names: Iterable[str], title: str, reason: str, notes: Notes) -> None:
    if listing := some(names, 6):
        notes.add_notice(f"left behind in {title}: {listing} ({reason})")
