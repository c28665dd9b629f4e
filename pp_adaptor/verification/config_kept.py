"""Checks that every setting of the source's config is kept, or is changed for a reason.

A conversion has three kinds of reason: new degrees of parallelism, a change to the tensors such as
a cast, and a translation, which rewrites the config for another library. A family's file says how
libraries differ: its `build` describes a Paddle library, and its `huggingface` part transformers.

A setting's path is its key, with the keys of any nested configs in front: `vision_config.depth`.

A family is the description of an architecture, and `spec` is its `huggingface` part. A `Side` is
the source or the target. Its checkpoint has a `model`, the `job` that saved it, and its files, in
`storage`. The manifest is the target's record of the conversion, with the command-line options in
`request`. `expected` says what the conversion's steps have done.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from ..conventions.config import flatten_text_config
from ..families.catalog import find_fusions_unknown_to_transformers, load_libraries
from ..formats.manifest import Manifest
from .expectations import Expectations
from .findings import Findings
from .library_settings import flatten_rope
from .sides import Side
from .trainer_cuts import CUT_SETTINGS

_TEXT_PREFIX = "text_config."
_DTYPE_KEYS = ("dtype", "torch_dtype")
_WRITER_KEYS = ("*_version", "_name_or_path", "auto_map", "model_type", "architectures")
"""These name the code that wrote a config or is to load it, which a translation replaces."""
_ROPE_KEYS = ("rope_*", "partial_rotary_factor")
"""The libraries spell these in three ways, so `settings.py` compares what they mean."""
_WINDOW_KEYS = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")
_LENGTH_KEYS = ("max_position_embeddings", "original_max_position_embeddings")
_LAYER_KEYS = ("num_hidden_layers", "*layer_types", "*rope_layers")
_UNSET_DEGREES = (None, -1, 1)
_ABSENT = object()
"""This stands for a key that a config lacks, which is not the same as a value of None."""


def check_settings_kept(
    source: Side,
    target: Side,
    manifest: Manifest,
    expected: Expectations,
    confirmed_sizes: set[str],
    findings: Findings,
) -> None:
    """Records each setting that the conversion has lost, changed or added without a reason.

    `confirmed_sizes` are the keys whose values in the target's config its tensors confirm.
    """
    source_config = source.checkpoint.model.config
    target_config = target.checkpoint.model.config
    if target.checkpoint.storage.lone_file or target.checkpoint.job.layout == "peft":
        return  # A single file or a PEFT adapter has no config.json of its own.
    if target_config is None:
        if source_config is not None and "config.json" in source.checkpoint.storage.files:
            findings.differ("the source has a config.json, and the target has none")
        return
    checker = _SettingsChecker(
        source, target, manifest, expected, confirmed_sizes, _flatten_config(target_config)
    )
    checker.check_dtype(findings)
    checker.check_degrees(findings)
    if source_config is None:
        return
    was_config_given_to_convert = bool(manifest.request and manifest.request.config)
    # `hints` are verify's own options that describe the source.
    is_config_given_to_verify = bool(source.checkpoint.storage.hints.config)
    if was_config_given_to_convert and not is_config_given_to_verify:
        findings.accept("the target's config came from --config: pass that to compare the two")
        return
    source_settings = _flatten_config(source_config)
    checker.check_source_settings(source_settings, findings)
    checker.check_added_token_ids(source_settings, findings)


def compare_token_ids(source: Side, target: Side, findings: Findings) -> None:
    """Records each token id that both configs state, with different values.

    This is for two checkpoints that no conversion links, whose configs may leave out different ids.
    """
    source_settings = flatten_text_config(source.checkpoint.model.config or {})
    target_settings = flatten_text_config(target.checkpoint.model.config or {})
    for key, source_id in source_settings.items():
        target_id = target_settings.get(key)
        if not key.endswith("_token_id") or source_id is None or target_id is None:
            continue
        if source_id != target_id:
            findings.differ(f"the config's {key} differs: {source_id} against {target_id}")


def list_changed_settings(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Returns the paths of the first config that the second lacks, or has other values for."""
    new_settings = _flatten_config(after)
    return [
        path
        for path, value in _flatten_config(before).items()
        if not _are_equal(value, new_settings.get(path, _ABSENT))
    ]


def _flatten_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings by their paths, with those of all nested configs."""
    settings = {}
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            for inner_key, inner_value in _flatten_config(value).items():
                settings[f"{key}.{inner_key}"] = inner_value
        else:
            settings[key] = value
    return settings


def _are_equal(first: Any, second: Any) -> bool:
    if second is _ABSENT:
        return False
    # NaN does not equal itself, but two NaNs have the same JSON text.
    return bool(first == second) or json.dumps(first, default=str) == json.dumps(second)


def _matches_any(key: str, globs: tuple[str, ...] | list[str]) -> bool:
    return any(fnmatchcase(key, glob) for glob in globs)


def _is_library_setting(path: str) -> bool:
    """Tells whether a setting says how one library runs a model, and not what that computes."""
    globs: list[str] = []
    for library in load_libraries().values():
        globs += library.runtime_settings
    return any(_matches_any(part, globs) for part in path.split("."))


def _map_keys_to_degrees() -> dict[str, str]:
    """Returns the degree, such as `mp`, that each of the libraries' config keys stands for."""
    degrees_by_key = {}
    for library in load_libraries().values():
        for degree, key in library.arguments.items():
            degrees_by_key[key] = degree
    return degrees_by_key


def _strip_pipe(architectures: Any) -> str:
    """Returns the class names as text, with `LlamaForCausalLMPipe` as `LlamaForCausalLM`."""
    return str(architectures).replace("Pipe", "")


@dataclass
class _SettingsChecker:
    """The checker knows what one conversion has done, and so which settings may differ."""

    source: Side
    target: Side
    manifest: Manifest
    expected: Expectations
    confirmed_sizes: set[str]
    target_settings: dict[str, Any]

    def __post_init__(self) -> None:
        self.families = [side.family for side in (self.source, self.target) if side.family]
        self.huggingface_specs = [
            family.export_mapping for family in self.families if family.export_mapping
        ]
        self.is_translated = self._was_config_translated()
        self.degrees_by_key = _map_keys_to_degrees()
        model = self.target.checkpoint.model
        self.target_dtypes = {parameter.main_tensor.dtype for _, parameter in model.parameters()}

    def _was_config_translated(self) -> bool:
        source = self.source
        expected = self.expected
        was_adjusted_for_library = expected.has_carried_settings
        if was_adjusted_for_library or source.is_pytorch != self.target.is_pytorch:
            return True
        if not source.is_pytorch:
            return self._has_paddle_library_changed()
        # Both sides are transformers models. To apply a rules file or resize the vocabulary, the
        # conversion translates such a model to Paddle's form and back.
        if expected.has_rules or expected.vocabulary_size:
            return True
        # The same goes for a source with fused sublayers that transformers cannot load.
        return bool(find_fusions_unknown_to_transformers(source.checkpoint.model))

    def _has_paddle_library_changed(self) -> bool:
        """Tells whether the target is for another Paddle library than the source."""
        source_library = self.source.checkpoint.job.library.value  # `.value` is its name.
        request = self.manifest.request
        if request and request.dst_library:
            return request.dst_library.lower() != source_library
        used_like_or_model = self.expected.follows_example
        if request and not used_like_or_model:
            return False  # Only --dst_library, --like or --model asks for another library.
        return source_library != self.target.checkpoint.job.library.value

    def check_source_settings(self, source_settings: dict[str, Any], findings: Findings) -> None:
        """Records each of the source's settings that is lost or changed without a reason."""
        for path, value in source_settings.items():
            if self.is_translated and _TEXT_PREFIX + path in source_settings:
                continue  # The same key in `text_config` overrides this one, and is checked.
            new_value = self._look_up_in_target(path)
            if _are_equal(value, new_value) or self._has_reason(path, value, new_value):
                continue
            heading = f"the config's {path} differs"
            if any(text.startswith(heading) for text in findings.differences):
                continue  # `settings.py` has reported it already.
            if new_value is _ABSENT:
                new_value = "nothing"
            findings.differ(f"{heading}: {value} against {new_value}")

    def _look_up_in_target(self, path: str) -> Any:
        """Returns the target's value of a setting, under the key that its library has for it."""
        candidates = [path]
        if self.is_translated:
            candidates.append(path.removeprefix(_TEXT_PREFIX))
            candidates += self._list_translated_keys(path)
        for candidate in candidates:
            if candidate in self.target_settings:
                return self.target_settings[candidate]
        return _ABSENT

    def _list_translated_keys(self, key: str) -> list[str]:
        """Returns the keys that transformers has for a key of Paddle's, and the reverse."""
        keys = []
        for spec in self.huggingface_specs:
            keys += [
                setting.transformers_key
                for setting in spec.config
                if setting.key == key and setting.transformers_key
            ]
            keys += [setting.key for setting in spec.config if setting.transformers_key == key]
        return keys

    def _has_reason(self, path: str, value: Any, new_value: Any) -> bool:
        """Tells whether this conversion had cause to change a setting, or to leave it out."""
        key = path.removeprefix(_TEXT_PREFIX)
        if key in self.confirmed_sizes and new_value is not _ABSENT:
            return True
        if new_value is _ABSENT and not value and _is_library_setting(path):
            return True  # A library's own switch may be left out if it was off.
        if self._follows_from_degrees(key, value, new_value):
            return True
        if self._follows_from_changes(key, value, new_value):
            return True
        return self.is_translated and self._has_reason_in_translation(path, value, new_value)

    def _follows_from_degrees(self, key: str, value: Any, new_value: Any) -> bool:
        """Tells whether the target's degrees of parallelism explain a changed setting."""
        if key in self.degrees_by_key:  # `check_degrees` checks the new value.
            return True
        if key in CUT_SETTINGS:  # These say where stages begin, which `placement.py` checks.
            return self.manifest.degrees.get("pp", 1) > 1
        if key == "sequence_parallel":  # It needs several mp ranks, so it is turned off at mp=1.
            return self.manifest.degrees.get("mp", 1) == 1 and new_value is False
        # A pipeline job has its own model class, whose name ends in `Pipe`.
        return key == "architectures" and _strip_pipe(value) == _strip_pipe(new_value)

    def _follows_from_changes(self, key: str, value: Any, new_value: Any) -> bool:
        """Tells whether a cast, a rules file or a resized vocabulary explains a changed setting."""
        expected = self.expected
        if key in _DTYPE_KEYS:
            return self._has_expected_dtype(value, new_value)
        if key.startswith("quantization_config") and new_value is _ABSENT:
            # A cast dequantises the weights. A translation drops this setting because it
            # describes the source's files.
            return bool(expected.dtype) or self.is_translated
        if expected.has_rules and _matches_any(key, _LAYER_KEYS):
            return new_value is not _ABSENT  # `settings.py` counts the layers that are left.
        return key == "vocab_size" and new_value == expected.vocabulary_size

    def _has_expected_dtype(self, value: Any, new_value: Any) -> bool:
        """Tells whether the target has the cast's dtype, or else the source's, under either key."""
        dtype = self.expected.dtype or value
        new_dtypes = [self._look_up_in_target(key) for key in _DTYPE_KEYS]
        return new_value in (dtype, _ABSENT) and dtype in new_dtypes

    def _has_reason_in_translation(self, path: str, value: Any, new_value: Any) -> bool:
        """Tells whether the move to another library explains a changed setting."""
        key = path.split(".")[-1]
        if value is None:  # None asks for a default, which the target may have to spell out.
            return True
        if _matches_any(key, _WRITER_KEYS) or _matches_any(key, _ROPE_KEYS):
            return True
        if key in _DTYPE_KEYS:
            return new_value is _ABSENT or str(new_value) in self.target_dtypes
        return _is_library_setting(path) or self._is_interpreted_differently(key, value, new_value)

    def _is_interpreted_differently(self, key: str, value: Any, new_value: Any) -> bool:
        """Tells whether the two libraries read a setting differently, so its value may change.

        `settings.py` then compares what each library computes from its own config.
        """
        for spec in self.huggingface_specs:
            if key in spec.unread_settings:
                return new_value is _ABSENT
            halves = spec.rope_halves
            source_config = self.source.checkpoint.model.config
            if halves and key == halves.setting and halves.is_on(source_config):
                return new_value is _ABSENT  # The order of q and k has taken its place.
            if key in spec.fixed_in_transformers:
                # transformers lacks this key, and always computes with one value. The setting may
                # go only if the source had that very value.
                return _are_equal(spec.fixed_in_transformers[key], value)
        if new_value is _ABSENT:
            return False
        return (
            key in self._collect_paddle_quirk_keys()
            or key in self._collect_translation_quirk_keys()
        )

    def _collect_paddle_quirk_keys(self) -> set[str]:
        """Returns the keys that a Paddle library ignores, or reads in a way of its own."""
        keys: set[str] = set()
        for family in self.families:
            build = family.build
            keys.update(build.fixed_settings, build.hard_coded, build.hard_coded_without_ep)
            for ignored_under_flag in build.hard_coded_with_flag.values():
                keys.update(ignored_under_flag)
            if build.windows:  # The library has its own rule for which layers use a sliding window.
                keys.update(_WINDOW_KEYS)
            # With `from_lengths`, the library ignores the stated rope scaling factor, and computes
            # it as the ratio of the two lengths.
            if build.rope_factor == "from_lengths" and self._has_rope_scaling():
                keys.update(_LENGTH_KEYS)
        return keys

    def _collect_translation_quirk_keys(self) -> set[str]:
        """Returns the keys that only one library reads, or that are inferred from the tensors."""
        keys: set[str] = set()
        for spec in self.huggingface_specs:
            keys.update(spec.fixed_in_paddle, spec.hard_coded)
            # With `count_of_blocks_with`, the value is the number of layers that have a sublayer.
            keys.update(setting.key for setting in spec.config if setting.count_of_blocks_with)
            if spec.windows:
                keys.update(_WINDOW_KEYS)
        return keys

    def _has_rope_scaling(self) -> bool:
        text_config = flatten_text_config(self.source.checkpoint.model.config or {})
        settings = flatten_rope(text_config)
        is_longrope = "rope's long_factor" in settings  # This counts even if no kind is stated.
        return settings["rope scaling"] != "none" or is_longrope

    def check_dtype(self, findings: Findings) -> None:
        """Records a dtype in the target's config that a cast has made untrue."""
        if not self.expected.dtype:
            return
        for key in _DTYPE_KEYS:
            dtype = self.target_settings.get(key)
            if dtype and dtype != self.expected.dtype and str(dtype) not in self.target_dtypes:
                findings.differ(
                    f"the target's config has {key}={dtype}, "
                    f"but its weights were cast to {self.expected.dtype}"
                )

    def check_degrees(self, findings: Findings) -> None:
        """Records each degree in the target's config that is not the target's."""
        if self.target.is_pytorch:
            return
        for key, name in self.degrees_by_key.items():
            if name == "sharding":  # The job's arguments decide this one, and no model reads it.
                continue
            stated_degree = self.target_settings.get(key)
            degree = self.manifest.degrees.get(name, 1)
            if stated_degree not in _UNSET_DEGREES and stated_degree != degree:
                findings.differ(
                    f"the target's config has {key}={stated_degree}, "
                    f"but the target has {name}={degree}"
                )

    def check_added_token_ids(self, source_settings: dict[str, Any], findings: Findings) -> None:
        """Records each token id that only the target states, unless it is a library's default."""
        for key, token_id in self.target_settings.items():
            if not key.endswith("_token_id") or token_id is None:
                continue
            if source_settings.get(key) is not None or _TEXT_PREFIX + key in source_settings:
                continue
            if token_id not in self._list_defaults(key):
                findings.differ(f"the config's {key} differs: nothing against {token_id}")

    def _list_defaults(self, key: str) -> list[Any]:
        """Returns the defaults that the libraries of both sides have for a setting."""
        defaults = [family.build.defaults.get(key) for family in self.families]
        for spec in self.huggingface_specs:
            for setting in spec.config:
                if setting.key == key:
                    defaults += [setting.default, setting.transformers_default]
        return defaults
