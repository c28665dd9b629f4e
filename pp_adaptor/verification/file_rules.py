"""States which of a source's files a target must have a copy of.

A conversion copies each file that it does not read, with some exceptions. Each layout (a format of
checkpoint files) has its own list of exceptions. The lists here are independent of those, so that
verify can catch a file that a layout has wrongly left out. A file's name is its path within the
checkpoint, with forward slashes. The manifest is the target's record of the conversion.

The flex layout is Paddle's distributed checkpoint, with .distcp and .metadata files. The fleet
layout has a folder for each rank, such as mp_00_sharding_00_pp_00. The single layout is an
unsplit model, and the serving layout is the output of the split command.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..extract import Extraction
from ..formats.manifest import MANIFEST, Manifest
from ..layouts.common.source import Source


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
_RNG_STATE = re.compile(r"rng_state(_\d+)?\.pth")
_FLEET_RANK_FILE = _compile_any(rf"{_RANK_FOLDER}/.*", r"meta_state\.pdopt")
# A folder from the Hub may hold the same weights in other formats, which would be stale.
_OTHER_FORMATS = _compile_any(
    r"(pytorch_model|consolidated|tf_model|flax_model|rust_model).*|.*\.(onnx|gguf|tflite)",
    r"(\.git|\.cache|onnx|original|coreml|openvino)/.*",
)
_ONLY_FOR_TRAINING = re.compile(r"trainer_state\..*|training_args\.bin|scaler\.pdparams|.*\.pdopt")
# These are the only files that the serving layout must have copies of.
FOR_SERVING = re.compile(r"(tokenizer|tokenization|special_tokens_map|generation_config)[^/]*")


@dataclass
class FileRules:
    """These are the rules for one conversion. `manifest` is the target's."""

    source: Extraction
    target: Source
    manifest: Manifest

    def __post_init__(self) -> None:
        manifest = self.manifest
        self.is_same_layout = manifest.layout == self.source.job.layout
        self.has_same_degrees = manifest.degrees == manifest.source.get("degrees")
        # A manifest of format 1 does not say whether the RNG state was to be reset.
        self.keeps_rng_state = manifest.request is not None and not manifest.request.reset_rng
        has_pickle = any(name.endswith(".pdparams") for name in self.target.tensor_files)
        is_single_safetensors = manifest.layout == "single" and not has_pickle
        self.is_for_inference = manifest.layout in ("huggingface", "peft") or is_single_safetensors

    def find_required_copy_name(self, name: str) -> str | None:
        """Returns the name under which the target must have a copy of this file, if it must."""
        if self.manifest.layout == "serving":
            return name if FOR_SERVING.fullmatch(name) else None
        if self._is_converted_or_dropped(name):
            return None
        if _NOT_OF_THIS_CHECKPOINT.fullmatch(name) or _OF_THE_OLD_SAVE.fullmatch(name):
            return None
        if _FLEET_RANK_FILE.fullmatch(name):
            return self._find_rank_file_copy_name(name)
        return name if self._is_of_use_to_target(name) else None

    def _is_of_use_to_target(self, name: str) -> bool:
        if _RNG_STATE.fullmatch(name):
            return self.keeps_rng_state and self._has_same_ranks()
        # EMA state with flex metadata is converted. EMA state without it fits only the old ranks.
        if name.startswith("ema_state/"):
            return False
        is_from_or_for_hub = "huggingface" in (self.source.job.layout, self.manifest.layout)
        if is_from_or_for_hub and _OTHER_FORMATS.fullmatch(name):
            return False
        if _ONLY_FOR_TRAINING.fullmatch(name):
            return not self.is_for_inference
        return True

    def _is_converted_or_dropped(self, name: str) -> bool:
        """Tells whether the conversion rewrites or drops this file, and never copies it."""
        if name == MANIFEST or name in self.source.storage.tensor_files:
            return True
        if name in _REWRITTEN:  # `claimed_files` has the files that a checkpoint's layout reads.
            return name in self.source.storage.claimed_files or name in self.target.claimed_files
        if name.endswith(".pdopt") and not self.source.model.has_optimizer:
            return True  # Only the weights were read, and the optimizer's files are left behind.
        return bool(_TENSOR_FILES.fullmatch(name))

    def _has_same_ranks(self) -> bool:
        """Tells whether the target has the same ranks as the source, as RNG state requires."""
        job = self.source.job
        if job.layout not in ("trainer", "unified", "flex"):
            return False
        # A flex checkpoint shows how many ranks saved it, but not all of their degrees. So the
        # known degrees must account for every rank. The other two layouts have no `rank_count`.
        rank_count = job.parallelism.rank_count
        knows_all_degrees = rank_count is None or rank_count.value == job.degrees.world_size
        return self.is_same_layout and self.has_same_degrees and knows_all_degrees

    def _find_rank_file_copy_name(self, name: str) -> str | None:
        """Returns the name that a file of a fleet rank's folder must have in the target, if any.

        A new rank inherits the files of the nearest old one. Under new degrees, it is only certain
        that the first rank stays first. A job of one rank may have its files without a folder.
        """
        if not self.is_same_layout or self.manifest.layout != "fleet":
            return None
        # meta_state.pdopt holds the RNG state, so it need not be a copy if that may be reset.
        if name.endswith("meta_state.pdopt") and not self.keeps_rng_state:
            return None
        if name.startswith(_FIRST_RANK_FOLDER) or "/" not in name:
            name_in_folder = name.removeprefix(_FIRST_RANK_FOLDER)
            if _FIRST_RANK_FOLDER.rstrip("/") in self.target.top_names:
                return _FIRST_RANK_FOLDER + name_in_folder
            return name_in_folder
        return name if self.has_same_degrees else None
