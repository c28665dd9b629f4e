"""Accounts for every file of a source: it was converted, copied, or left out for a reason.

The reasons are stated here a second time, apart from the layouts' own lists.
"""

from __future__ import annotations

import filecmp
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError, some
from ..extract import Extraction
from ..formats.file_kinds import is_loose
from ..formats.json_file import read_json
from ..formats.listing import list_files
from ..formats.manifest import MANIFEST, Manifest
from ..layouts.common.source import Source
from ..paths import absolute
from .findings import Findings


def _compile_any(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


_RANK_FOLDER = r"mp_\d+_sharding_\d+_pp_\d+"
_FIRST_RANK_FOLDER = "mp_00_sharding_00_pp_00/"
_FLEX_FOLDER = r"(model_state|optimizer_state|master_weight|ema_state)"

# A copy of these would be loaded in place of the converted tensors, or would contradict them.
_TENSOR_FILES = _compile_any(
    rf"({_RANK_FOLDER}/)?(model\.pdparams|model_state\.pdopt)",
    rf"({_FLEX_FOLDER}/)?(\d+_\d+\.(distcp|safetensors)|\d+\.metadata)",
    r"optimizer_state|master_weight",
    r"((lora_)?model_state|optimizer|model)(\.\w+)?\.(pdparams|pdopt|safetensors)",
    r"(model|peft_model|optimizer|master_weights)(-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?",
    r"adapter_model\.(safetensors|bin)|adapter_config\.json|model_meta\.json",
)
# The conversion writes these anew, and other checks compare what they hold.
_REWRITTEN = ("config.json", "lora_config.json", "scheduler.pdparams")
_NOT_OF_THIS_CHECKPOINT = _compile_any(r"checkpoint-\d+/.*", r"(.*/)?lost\+found/.*")
# These describe the old ranks, or say that the old save was complete.
_OF_THE_OLD_SAVE = _compile_any(
    r"saved_signal_\d+|\.\w+\.done\.\d+|\.saving_info",
    r"shard_meta\..*\.json|static_name_to_dyg_name\.json|auto_infer/.*",
)
_RANDOM_STATE = re.compile(r"rng_state(_\d+)?\.pth")
_FLEET_RANK_FILE = _compile_any(rf"{_RANK_FOLDER}/.*", r"meta_state\.pdopt")
# A folder from the Hub may hold the same weights in other formats, which would be stale.
_OTHER_FORMATS = _compile_any(
    r"(pytorch_model|consolidated|tf_model|flax_model|rust_model).*|.*\.(onnx|gguf|tflite)",
    r"(\.git|\.cache|onnx|original|coreml|openvino)/.*",
)
_ONLY_FOR_TRAINING = re.compile(r"trainer_state\..*|training_args\.bin|scaler\.pdparams|.*\.pdopt")
_FOR_SERVING = re.compile(r"(tokenizer|tokenization|special_tokens_map|generation_config)[^/]*")
_VOCABULARY = re.compile(r"(tokenizer|tekken|vocab)\.(json|txt)|[^/]+\.(model|tiktoken|spm)")
_OF_THE_TOKENIZER = _compile_any(
    _VOCABULARY.pattern,
    r"(tokenizer_config|special_tokens_map|added_tokens)\.json|merges\.txt|tokenization_\w+\.py",
    r"chat_template\.\w+|additional_chat_templates/.*",
)
# The files of one group belong together, so a target takes them all from one folder.
_GROUPS = (
    _OF_THE_TOKENIZER,
    re.compile(r"generation_config\.json"),
    re.compile(r"\w*processor_config\.json|\w*processing_\w+\.py"),
    re.compile(r"(modeling|configuration)_\w+\.py"),
)


def check_side_files(
    source: Extraction,
    target: Source,
    manifest: Manifest,
    adapter: Extraction | None,
    findings: Findings,
) -> None:
    """`manifest` is the target's, and `adapter` the one that was merged, if it is at hand."""
    if target.lone_file:  # A target that is one file has no place for any other.
        return
    lost = []
    newer = []
    for name, name_in_target in _find_uncopied_files(source, target, manifest, adapter):
        if not _was_in_source(name, name_in_target, manifest):
            newer.append(name)
        elif name_in_target in target.files:
            findings.differ(f"{target}: {name_in_target} differs from the source's")
        elif is_loose(name) and name_in_target in manifest.files:
            findings.accept(f"{name} was copied, and has been removed from {target} since")
        else:
            lost.append(name_in_target)
    if lost:
        findings.differ(f"{target} lacks the source's {some(lost, 8)}")
    if newer:
        findings.accept(f"not copied, as the source may have gained them since: {some(newer)}")
    # Releases that recorded no request took nothing but the weights from an adapter.
    if adapter and manifest.request:
        _check_files_of_adapter(adapter, target, manifest, findings)
    elif manifest.request and manifest.request.config and not manifest.request.merge_lora:
        _check_files_of_config_folder(source.storage, target, manifest, findings)


def _check_files_of_config_folder(
    source: Source, target: Source, manifest: Manifest, findings: Findings
) -> None:
    """An export takes from --config the vocabulary and generation config that its source lacks."""
    if manifest.layout != "huggingface" or not source.hints.config:
        return
    config = absolute(source.hints.config)
    folder = config.parent if config.name == "config.json" else config
    has_vocabulary = any(map(_VOCABULARY.fullmatch, source.files))
    for path in sorted(folder.glob("*")):
        name = path.name
        is_due = name == "generation_config.json" and name not in source.files
        if _VOCABULARY.fullmatch(name) and not has_vocabulary:
            is_due = True
        if not (is_due and path.is_file() and os.access(path, os.R_OK)):
            continue
        copy = target.files.get(name)
        if copy is None:
            findings.differ(f"{target} lacks the --config folder's {name}")
        elif not have_same_bytes(path, copy):
            findings.differ(f"{target}: {name} differs from the --config folder's")


def _check_files_of_adapter(
    adapter: Extraction, target: Source, manifest: Manifest, findings: Findings
) -> None:
    """A merged model must have the tokenizer and the like that its adapter was trained with."""
    adapter_files = adapter.storage.list_side_files()
    has_vocabulary = any(map(_VOCABULARY.fullmatch, adapter_files))
    for name, path in adapter_files.items():
        is_of_tokenizer = has_vocabulary and _OF_THE_TOKENIZER.fullmatch(name)
        if not is_of_tokenizer and name not in ("chat_template.jinja", "generation_config.json"):
            continue
        copy = target.files.get(name)
        if copy is None:
            findings.differ(f"{target} lacks the adapter's {name}")
        elif not _is_faithful_copy(name, path, copy, manifest):
            findings.differ(f"{target}: {name} differs from the adapter's")


def _find_uncopied_files(
    source: Extraction, target: Source, manifest: Manifest, adapter: Extraction | None
) -> Iterator[tuple[str, str]]:
    """Yields each file of which the target lacks a true copy, with the name that is due there."""
    account = _FileAccount(source, target, manifest)
    source_files = list_files(source.storage.roots, source.storage.files)
    adapter_files = {}
    if adapter:
        adapter_files = list_files(adapter.storage.roots, adapter.storage.files)
    has_borrowed_tokenizer = _has_tokenizer_of_config_folder(source_files, target, manifest)
    for name, path in source_files.items():
        name_in_target = account.find_due_copy(name)
        if name_in_target is None:
            continue
        copy = target.files.get(name_in_target)
        if copy and (is_loose(name) or _is_faithful_copy(name, path, copy, manifest)):
            continue
        if _is_replaced_by_adapter(name, copy, adapter_files, manifest):
            continue
        if has_borrowed_tokenizer and _OF_THE_TOKENIZER.fullmatch(name):
            continue
        yield name, name_in_target


def is_for_serving(name: str) -> bool:
    return bool(_FOR_SERVING.fullmatch(name))


def have_same_bytes(first: Path, second: Path) -> bool:
    filecmp.clear_cache()  # It would take a file of the same size and time for unchanged.
    return filecmp.cmp(first, second, shallow=False)


def _was_in_source(name: str, name_in_target: str, manifest: Manifest) -> bool:
    if manifest.source_files is None:  # A manifest of format 1 lists only what was written.
        return name_in_target in manifest.files
    return name in manifest.source_files


def _is_faithful_copy(name: str, original: Path, copy: Path, manifest: Manifest) -> bool:
    if have_same_bytes(original, copy):
        return True
    if name != "tokenizer_config.json" or manifest.layout != "huggingface":
        return False
    # An export names the class that transformers has, and may add tokens that PaddleNLP implies.
    try:
        settings = read_json(original)
        new_settings = read_json(copy)
    except InputError:
        return False
    if settings.pop("tokenizer_class", None) not in ("GPTTokenizer", "Llama3Tokenizer"):
        return False
    tokens = settings.pop("added_tokens_decoder", None)
    new_tokens = new_settings.get("added_tokens_decoder")
    if isinstance(tokens, dict) and isinstance(new_tokens, dict):
        settings["added_tokens_decoder"] = new_tokens | tokens
    elif tokens:
        return False
    return settings.items() <= new_settings.items()


def _is_replaced_by_adapter(
    name: str, copy: Path | None, adapter_files: dict[str, Path], manifest: Manifest
) -> bool:
    """A merged model takes the tokenizer and the like that its adapter was trained with."""
    for group in _GROUPS:
        if not group.fullmatch(name):
            continue
        if copy is None:
            return name not in adapter_files and any(map(group.fullmatch, adapter_files))
        if name in adapter_files:
            return _is_faithful_copy(name, adapter_files[name], copy, manifest)
        if name == "tokenizer.model" and "sentencepiece.bpe.model" in adapter_files:
            # An export also has PaddleNLP's vocabulary under the name that transformers knows.
            return have_same_bytes(adapter_files["sentencepiece.bpe.model"], copy)
    return False


def _has_tokenizer_of_config_folder(
    source_files: dict[str, Path], target: Source, manifest: Manifest
) -> bool:
    """An export takes the --config folder's tokenizer, if the source's has no vocabulary."""
    if manifest.layout != "huggingface" or not (manifest.request and manifest.request.config):
        return False
    if any(map(_VOCABULARY.fullmatch, source_files)):
        return False
    return any(map(_VOCABULARY.fullmatch, target.files))


@dataclass
class _FileAccount:
    source: Extraction
    target: Source
    manifest: Manifest

    def __post_init__(self) -> None:
        manifest = self.manifest
        self.is_same_layout = manifest.layout == self.source.job.layout
        self.has_same_degrees = manifest.degrees == manifest.source.get("degrees")
        # A manifest of format 1 does not say whether the random state was to be reset.
        self.keeps_random_state = manifest.request is not None and not manifest.request.reset_rng
        has_pickle = any(name.endswith(".pdparams") for name in self.target.tensor_files)
        is_single_safetensors = manifest.layout == "single" and not has_pickle
        self.is_for_inference = manifest.layout in ("huggingface", "peft") or is_single_safetensors

    def find_due_copy(self, name: str) -> str | None:
        """Returns the name under which the target must have a copy of this file, if it must."""
        if self.manifest.layout == "serving":
            return name if is_for_serving(name) else None
        if self._is_converted(name):
            return None
        if _NOT_OF_THIS_CHECKPOINT.fullmatch(name) or _OF_THE_OLD_SAVE.fullmatch(name):
            return None
        if _FLEET_RANK_FILE.fullmatch(name):
            return self._find_due_copy_of_rank_file(name)
        if _RANDOM_STATE.fullmatch(name):
            return name if self._is_same_job() and self.keeps_random_state else None
        if name.startswith("ema_state/"):  # Without metadata, it fits the old ranks alone.
            return None
        is_from_or_for_hub = "huggingface" in (self.source.job.layout, self.manifest.layout)
        if is_from_or_for_hub and _OTHER_FORMATS.fullmatch(name):
            return None
        if _ONLY_FOR_TRAINING.fullmatch(name) and self.is_for_inference:
            return None
        return name

    def _is_converted(self, name: str) -> bool:
        if name == MANIFEST or name in self.source.storage.tensor_files:
            return True
        if name in _REWRITTEN:
            return name in self.source.storage.taken_names or name in self.target.taken_names
        if name.endswith(".pdopt") and not self.source.model.has_optimizer:
            return True  # Only the weights could be read.
        return bool(_TENSOR_FILES.fullmatch(name))

    def _is_same_job(self) -> bool:
        """Random state belongs to a rank's place in its job, so only the same job takes it."""
        job = self.source.job
        if job.layout not in ("trainer", "unified", "flex"):
            return False
        # A flex checkpoint shows how many ranks saved it, but not all of their degrees.
        shows_all_ranks = (
            job.parallelism.rank_count is None
            or job.parallelism.rank_count.value == job.degrees.world_size
        )
        return self.is_same_layout and self.has_same_degrees and shows_all_ranks

    def _find_due_copy_of_rank_file(self, name: str) -> str | None:
        """A fleet rank inherits the files of the nearest old one. The first rank stays first."""
        if not self.is_same_layout or self.manifest.layout != "fleet":
            return None
        if name.endswith("meta_state.pdopt") and not self.keeps_random_state:
            return None
        if name.startswith(_FIRST_RANK_FOLDER) or "/" not in name:
            own_name = name.removeprefix(_FIRST_RANK_FOLDER)
            if _FIRST_RANK_FOLDER.rstrip("/") in self.target.top_names:
                return _FIRST_RANK_FOLDER + own_name
            return own_name
        return name if self.has_same_degrees else None
