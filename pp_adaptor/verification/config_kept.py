"""Accounts for every setting of the source's config: it is kept, or changed for a reason."""

from __future__ import annotations

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from ..conventions.config import of_the_text
from ..families.catalog import left_fused, libraries
from ..formats.manifest import Manifest
from .expectations import Expectations
from .findings import Findings
from .library_settings import flatten_rope
from .sides import Side
from .trainer_cuts import CUT_SETTINGS

_TEXT = "text_config."
_DTYPE_KEYS = ("dtype", "torch_dtype")
_ABOUT_THE_WRITER = ("*_version", "_name_or_path", "auto_map", "model_type", "architectures")
"""These name the code that wrote a config or is to load it, which a translation replaces."""
_ROPE = ("rope_*", "partial_rotary_factor")
"""The libraries spell these in three ways, so `settings.py` compares what they mean."""
_WINDOWS = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")
_LENGTHS = ("max_position_embeddings", "original_max_position_embeddings")
_ONE_FOR_EACH_LAYER = ("*layer_types", "*rope_layers")
_ABSENT = object()


def check_settings_kept(
    source: Side,
    target: Side,
    manifest: Manifest,
    expected: Expectations,
    confirmed_sizes: set[str],
    findings: Findings,
) -> None:
    """`confirmed_sizes` are the keys whose values in the target's config its tensors confirm."""
    source_config = source.checkpoint.model.config
    target_config = target.checkpoint.model.config
    if target.checkpoint.storage.lone_file or target.checkpoint.job.layout == "peft":
        return  # These have no config of their own.
    if target_config is None:
        if source_config is not None and "config.json" in source.checkpoint.storage.files:
            findings.differ("the source has a config.json, and the target has none")
        return
    account = _Account(source, target, manifest, expected, confirmed_sizes, _flatten(target_config))
    account.check_degrees_and_dtype(findings)
    if source_config is None:
        return
    if manifest.request and manifest.request.config and not source.checkpoint.storage.hints.config:
        findings.accept("the target's config came from --config: pass that to compare the two")
        return
    settings = _flatten(source_config)
    for path, value in settings.items():
        if _TEXT + path in settings and account.is_translated:
            continue  # The language model's own setting counts.
        new_value = account.look_up(path)
        if _are_equal(value, new_value) or account.has_reason(path, value, new_value):
            continue
        if any(text.startswith(f"the config's {path} differs") for text in findings.differences):
            continue
        shown = "nothing" if new_value is _ABSENT else new_value
        findings.differ(f"the config's {path} differs: {value} against {shown}")
    account.check_added_token_ids(settings, findings)


def compare_token_ids(source: Side, target: Side, findings: Findings) -> None:
    """Two configs that no conversion links may leave out different ids, but must not disagree."""
    source_settings = of_the_text(source.checkpoint.model.config or {})
    target_settings = of_the_text(target.checkpoint.model.config or {})
    for key, token_id in source_settings.items():
        other_id = target_settings.get(key)
        if key.endswith("_token_id") and None not in (token_id, other_id) and token_id != other_id:
            findings.differ(f"the config's {key} differs: {token_id} against {other_id}")


def list_changed_settings(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Returns the keys of the first config that the second lacks, or has other values for."""
    new_settings = _flatten(after)
    return [
        path
        for path, value in _flatten(before).items()
        if not _are_equal(value, new_settings.get(path, _ABSENT))
    ]


def _flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Gives the settings of each of a model's parts dotted keys, such as vision_config.depth."""
    settings = {}
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            for inner_key, inner_value in _flatten(value).items():
                settings[f"{key}.{inner_key}"] = inner_value
        else:
            settings[key] = value
    return settings


def _are_equal(first: Any, second: Any) -> bool:
    if second is _ABSENT:
        return False
    # NaN does not equal itself, but is spelled alike.
    return bool(first == second) or json.dumps(first, default=str) == json.dumps(second)


def _matches_any(key: str, globs: tuple[str, ...] | list[str]) -> bool:
    return any(fnmatchcase(key, glob) for glob in globs)


def _is_a_librarys_own(path: str) -> bool:
    """Such a setting says how one library runs a model, and not what the model computes."""
    globs = [glob for library in libraries().values() for glob in library.own_settings]
    return any(_matches_any(part, globs) for part in path.split("."))


def _list_degree_keys() -> dict[str, str]:
    """Returns the degree that each of the libraries' config keys stands for."""
    return {
        key: degree for library in libraries().values() for degree, key in library.arguments.items()
    }


def _strip_pipe(architectures: Any) -> str:
    return str(architectures).replace("Pipe", "")


@dataclass
class _Account:
    source: Side
    target: Side
    manifest: Manifest
    expected: Expectations
    confirmed_sizes: set[str]
    target_settings: dict[str, Any]

    def __post_init__(self) -> None:
        self.families = [side.family for side in (self.source, self.target) if side.family]
        self.specs = [
            family.file.huggingface for family in self.families if family.file.huggingface
        ]
        self.is_translated = self._was_config_translated()
        self.degree_keys = _list_degree_keys()
        model = self.target.checkpoint.model
        self.dtypes = {parameter.main_tensor.dtype for _, parameter in model.parameters()}

    def _was_config_translated(self) -> bool:
        source = self.source
        target = self.target
        expected = self.expected
        if expected.has_carried_settings or source.is_pytorch != target.is_pytorch:
            return True
        if source.is_pytorch:  # A change of structure goes through Paddle's form, and back.
            return bool(
                expected.has_rules
                or expected.vocabulary_size
                or left_fused(source.checkpoint.model)
            )
        request = self.manifest.request
        if request and not (request.dst_library or expected.follows_example):
            return False
        if request and request.dst_library:
            return request.dst_library.lower() != source.checkpoint.job.library.value
        return source.checkpoint.job.library.value != target.checkpoint.job.library.value

    def look_up(self, path: str) -> Any:
        """Returns the target's value of a setting, under the key that its library has for it."""
        paths = [path]
        if self.is_translated:
            paths.append(path.removeprefix(_TEXT))
            for spec in self.specs:
                paths += [key.theirs for key in spec.config if key.key == path and key.theirs]
                paths += [key.key for key in spec.config if key.theirs == path]
        for candidate in paths:
            if candidate in self.target_settings:
                return self.target_settings[candidate]
        return _ABSENT

    def has_reason(self, path: str, value: Any, new_value: Any) -> bool:
        """Tells whether this conversion had cause to change a setting, or to leave it out."""
        key = path.removeprefix(_TEXT)
        if key in self.confirmed_sizes and new_value is not _ABSENT:
            return True
        if new_value is _ABSENT and not value and _is_a_librarys_own(path):
            return True  # It was switched off.
        if self._follows_from_degrees(key, value, new_value):
            return True
        if self._follows_from_changes(key, value, new_value):
            return True
        return self.is_translated and self._has_reason_in_translation(path, value, new_value)

    def _follows_from_degrees(self, key: str, value: Any, new_value: Any) -> bool:
        if key in self.degree_keys:  # `check_degrees_and_dtype` checks the new value.
            return True
        if key in CUT_SETTINGS:  # `placement.py` checks the stages against the new value.
            return self.manifest.degrees.get("pp", 1) > 1
        if key == "sequence_parallel":
            return self.manifest.degrees.get("mp", 1) == 1 and new_value is False
        return key == "architectures" and _strip_pipe(value) == _strip_pipe(new_value)

    def _follows_from_changes(self, key: str, value: Any, new_value: Any) -> bool:
        expected = self.expected
        if key in _DTYPE_KEYS:  # Either spelling will do.
            dtype = expected.dtype or value
            new_dtypes = [self.look_up(spelling) for spelling in _DTYPE_KEYS]
            return new_value in (dtype, _ABSENT) and dtype in new_dtypes
        if key.startswith("quantization_config") and new_value is _ABSENT:
            return bool(expected.dtype) or self.is_translated
        if expected.has_rules and _matches_any(key, ("num_hidden_layers", *_ONE_FOR_EACH_LAYER)):
            return new_value is not _ABSENT  # `settings.py` counts the layers that are left.
        return key == "vocab_size" and new_value == expected.vocabulary_size

    def _has_reason_in_translation(self, path: str, value: Any, new_value: Any) -> bool:
        key = path.rpartition(".")[2]
        if value is None:  # The other library's default may have to be spelled out.
            return True
        if _matches_any(key, _ABOUT_THE_WRITER) or _matches_any(key, _ROPE):
            return True
        if key in _DTYPE_KEYS:
            return new_value is _ABSENT or str(new_value) in self.dtypes
        return _is_a_librarys_own(path) or self._is_read_otherwise(key, value, new_value)

    def _is_read_otherwise(self, key: str, value: Any, new_value: Any) -> bool:
        """The two libraries read this setting differently, so a translation may restate it.

        `settings.py` compares what each library computes from its own config.
        """
        restated_keys: set[str] = set()
        for family in self.families:
            build = family.build
            restated_keys.update(build.computes_with, build.ignores, build.ignores_without_ep)
            restated_keys.update(*build.ignores_with.values())
            if build.windows:
                restated_keys.update(_WINDOWS)
            if build.rope_factor == "from_lengths" and self._has_rope_scaling():
                restated_keys.update(_LENGTHS)
        for spec in self.specs:
            if key in spec.our_fixed:  # transformers has no such key, and knows just this value.
                return _are_equal(spec.our_fixed[key], value)
            if spec.windows:
                restated_keys.update(_WINDOWS)
            restated_keys.update(spec.their_fixed, spec.ignores)
            restated_keys.update(listed.key for listed in spec.config if listed.blocks_with)
        return key in restated_keys and new_value is not _ABSENT

    def _has_rope_scaling(self) -> bool:
        settings = flatten_rope(of_the_text(self.source.checkpoint.model.config or {}))
        return settings["rope scaling"] != "none" or "rope's long_factor" in settings

    def check_degrees_and_dtype(self, findings: Findings) -> None:
        """These settings are wrong if they have stayed as they were."""
        if self.expected.dtype:
            for key in _DTYPE_KEYS:
                dtype = self.target_settings.get(key)
                if dtype and dtype != self.expected.dtype and str(dtype) not in self.dtypes:
                    findings.differ(
                        f"the target's config has {key}={dtype}, "
                        f"but its weights were cast to {self.expected.dtype}"
                    )
        if self.target.is_pytorch:
            return
        for key, name in self.degree_keys.items():
            stated = self.target_settings.get(key)
            degree = self.manifest.degrees.get(name, 1)
            # The job's arguments decide the sharding degree, and no model reads it.
            if name != "sharding" and stated not in (None, -1, 1, degree):
                findings.differ(
                    f"the target's config has {key}={stated}, but the target has {name}={degree}"
                )

    def check_added_token_ids(self, source_settings: dict[str, Any], findings: Findings) -> None:
        """A token id that the source's config leaves open can only be a library's default."""
        for key, token_id in self.target_settings.items():
            if not key.endswith("_token_id") or token_id is None:
                continue
            if source_settings.get(key) is not None or _TEXT + key in source_settings:
                continue
            defaults = [family.build.defaults.get(key) for family in self.families]
            for spec in self.specs:
                for listed in spec.config:
                    if listed.key == key:
                        defaults += [listed.default, listed.their_default]
            if token_id not in defaults:
                findings.differ(f"the config's {key} differs: nothing against {token_id}")
