"""Compares what two checkpoints hold besides tensors: their configs, schedulers and step counts.

Configs are compared by what a model computes from them, since two libraries may spell one setting
differently, or have different defaults. A config is "translated" if it was rewritten for another
library. `config_kept.py` has the stricter check that no setting was lost on the way.

A reading is a config's settings, either as written or as its library computes with them. A side is
the source or the target. "Rules" are those of a --rules file, which may drop or renumber blocks
(transformer layers). A *family* is our YAML description of an architecture. `findings.differ`
records a failure, and `findings.accept` a mere note.
"""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from ..conventions.block_scales import QUANTISATION_KEY, read_block_size
from ..conventions.patterns import make_natural_sort_key
from ..families.catalog import load_libraries
from ..formats.pickle_reader import parse_pickle
from ..model.model import Adapter, Model, get_lora_settings
from .classifiers import check_classifier, is_classifier
from .expectations import Expectations
from .findings import Findings
from .library_settings import (
    Settings,
    flatten_rope,
    is_library_certain,
    merge_nested_configs,
    read_settings,
)
from .sides import Side
from .trainer_cuts import CUT_SETTINGS

_UNCOMPARED_KEY = re.compile(
    # These say how a job runs, or which code wrote the config.
    r".*(parallel|_degree|_version).*|_.*|architectures|model_type|auto_map"
    r"|use_cache|initializer_range"
    # These have checks of their own, most of them against the tensors.
    r"|.*dtype.*|fuse_.*|.*_token_id|vocab_size|(num_)?key_value_heads|tie_word_embeddings"
)
_LORA_SCALE_KEYS = ("lora_alpha", "rslora", "use_rslora", "alpha_pattern")
_PER_LAYER_KEY_ENDINGS = ("layer_types", "rope_layers")
_MAX_QUOTED_CHARACTERS = 120


def compare_progress(
    source: Model, target: Model, is_same_layout: bool, findings: Findings
) -> None:
    """Records any difference in how far training has come: the scheduler, step and epoch."""
    _compare_optimizer_extras(source, target, findings)
    for name in ("step", "epoch"):
        source_count = getattr(source, name)
        target_count = getattr(target, name)
        if source_count is None or source_count == target_count:
            continue
        if target_count is None and not is_same_layout:
            continue  # The other layout may have no place for this count.
        findings.differ(f"the {name} differs: {source_count} against {target_count}")


def _compare_optimizer_extras(source: Model, target: Model, findings: Findings) -> None:
    """Compares what an optimizer pickles beside its tensors, such as its scheduler's state."""
    source_extras = source.optimizer.extras if source.optimizer else {}
    target_extras = target.optimizer.extras if target.optimizer else {}
    for key in sorted(source_extras.keys() | target_extras.keys()):
        if source_extras.get(key) != target_extras.get(key):
            source_text = _describe_pickle(source_extras.get(key))
            target_text = _describe_pickle(target_extras.get(key))
            findings.differ(f"{key} differs: {source_text} against {target_text}")


def _describe_pickle(data: bytes | None) -> str:
    if not data:
        return "missing"
    return str(parse_pickle(data))[:_MAX_QUOTED_CHARACTERS]


def compare_configs(source: Side, target: Side, expected: Expectations, findings: Findings) -> None:
    """Records each setting that would make the two models compute different things."""
    _compare_lora_scales(source.checkpoint.model, target.checkpoint.model, findings)
    check_classifier(source, target, findings)
    if source.checkpoint.model.config is None or target.checkpoint.model.config is None:
        return
    _compare_settings(source, target, expected, findings)
    is_source_tied = _is_head_tied(source)
    is_target_tied = _is_head_tied(target)
    do_ties_disagree = {is_source_tied, is_target_tied} == {True, False}  # None means unknown.
    # Rules may drop or rename the output layer or the table, which can change the tie.
    if do_ties_disagree and not expected.has_rules:
        findings.differ(
            f"the config's tie_word_embeddings differs: {is_source_tied} against {is_target_tied}"
        )


def _compare_lora_scales(source: Model, target: Model, findings: Findings) -> None:
    """Compares two adapters' scales, which change what the same tensors add to a model."""
    source_settings = get_lora_settings(source)
    target_settings = get_lora_settings(target)
    if not source_settings or not target_settings:
        return
    for key in _LORA_SCALE_KEYS:
        source_value = source_settings.get(key)
        target_value = target_settings.get(key)
        is_set = bool(source_value or target_value)
        if is_set and source_value != target_value:
            findings.differ(f"the adapter's {key} differs: {source_value} against {target_value}")


def _is_head_tied(side: Side) -> bool | None:
    """Tells whether the output layer shares the embedding table, or None if that is unknown."""
    model = side.checkpoint.model
    if isinstance(model, Adapter):  # An adapter need not hold the table, which would show a tie.
        return None
    if is_classifier(side):  # It has no output layer to tie.
        return None
    if side.is_pytorch:
        config = model.config or {}
        return config.get("tie_word_embeddings")
    # The tie is known only for keys like `lm_head.weight` (not a pipeline's `9.weight`), and only
    # if the family names the two tied keys.
    if model.has_pipeline_keys or not side.family or not side.family.file.tied:
        return None
    return model.has_tied_head


def _compare_settings(
    source: Side, target: Side, expected: Expectations, findings: Findings
) -> None:
    is_translated = _are_of_different_libraries(source, target)
    source_readings = _list_readings(source, is_translated)
    target_settings = _read_config(target, is_translated, by_library=True)
    written_in_target = _read_config(target, is_translated, by_library=False)

    # A key that the target lacks is normally a fault, since it falls back to a default. After a
    # translation or rules, only the keys that both configs have are compared.
    keys = set(source_readings[0])
    if is_translated or expected.has_rules:
        keys &= target_settings.keys()
    if expected.dtype and read_block_size(source.checkpoint.model.config):
        # The source is block-quantised and was cast, so its quantisation setting must be gone.
        keys.add(QUANTISATION_KEY)
        for reading in source_readings:
            reading[QUANTISATION_KEY] = None
    if expected.has_rules:
        for reading in source_readings:
            reading.update(_recount_layers(source, reading))

    for key in _list_unread_settings(source, target):
        keys.discard(key)
        if key in (target.checkpoint.model.config or {}):
            findings.differ(f"the target's config has {key}, which the source does not read")

    keys -= _list_settings_lost_in_resize(source, expected, keys - target_settings.keys())

    for key in sorted(keys):
        if _must_agree(key, source, target_settings):
            _compare_setting(key, source_readings, target_settings, written_in_target, findings)


def _list_settings_lost_in_resize(source: Side, expected: Expectations, keys: set[str]) -> set[str]:
    """Returns those of the keys that only say how some Paddle library runs this model.

    A Hugging Face model is resized in Paddle's form, and so loses them as an export does.
    """
    mapping = source.family.export_mapping if source.family else None
    if mapping is None or not source.is_pytorch or not expected.vocabulary_size:
        return set()
    runtime_keys: set[str] = set()
    for library in load_libraries().values():
        for glob in library.runtime_settings:
            runtime_keys.update(key for key in keys if fnmatchcase(key, glob))
    return runtime_keys - {setting.key for setting in mapping.config}


def _list_unread_settings(source: Side, target: Side) -> list[str]:
    """Returns the settings that an export must leave out, lest transformers obey them."""
    mapping = source.family.export_mapping if source.family else None
    is_export = target.is_pytorch and not source.is_pytorch
    return mapping.unread_settings if mapping and is_export else []


def _are_of_different_libraries(source: Side, target: Side) -> bool:
    if source.is_pytorch != target.is_pytorch:
        return True
    source_library = source.family.library.title if source.family else None
    target_library = target.family.library.title if target.family else None
    return source_library != target_library


def _list_readings(source: Side, is_translated: bool) -> list[Settings]:
    """Returns the settings as the library reads them, and as written if the library is a guess."""
    readings = [_read_config(source, is_translated, by_library=True)]
    if not is_library_certain(source):
        readings.append(_read_config(source, is_translated, by_library=False))
    return readings


def _read_config(side: Side, is_translated: bool, by_library: bool) -> Settings:
    """Returns a side's settings. Those of a translation are brought under common keys.

    With `by_library`, a translation's values are those that its library computes with.
    """
    # The family's `huggingface` section maps the libraries' keys onto each other. Without it, the
    # config can only be taken as written.
    if is_translated and side.family and side.family.export_mapping:
        return read_settings(side, side.family.export_mapping, by_library)
    config = side.checkpoint.model.config or {}
    return flatten_rope(merge_nested_configs(config))


def _recount_layers(source: Side, settings: Settings) -> Settings:
    """Returns num_hidden_layers and the per-layer lists, updated for the blocks that rules kept.

    The result is empty unless the keys show all of the config's layers. An adapter's keys may skip
    blocks, and pipeline keys, such as `3.mlp.weight`, have no block numbers.
    """
    model = source.checkpoint.model
    if model.has_pipeline_keys or get_lora_settings(model):
        return {}
    layer_count = settings.get("num_hidden_layers")
    block_count = len(source.checkpoint.job.pipeline.blocks.value)
    if not isinstance(layer_count, int) or layer_count > block_count:
        return {}
    remaining_blocks = _list_remaining_blocks(source, layer_count)
    if not remaining_blocks:
        return {}
    new_settings: Settings = {"num_hidden_layers": len(remaining_blocks)}
    for key, value in settings.items():
        if key.endswith(_PER_LAYER_KEY_ENDINGS) and value and len(value) == layer_count:
            new_settings[key] = [value[block] for block in remaining_blocks]
    return new_settings


def _list_remaining_blocks(source: Side, layer_count: int) -> list[int]:
    """Returns the old numbers of the blocks that rules have left, ordered by their new keys."""
    blocks: list[int] = []
    for copy in sorted(source.copies, key=lambda copy: make_natural_sort_key(copy.key)):
        if copy.block is not None and copy.block < layer_count:
            blocks.append(copy.block)
    return list(dict.fromkeys(blocks))  # This drops the repeats, and keeps the order.


def _must_agree(key: str, source: Side, target_settings: Settings) -> bool:
    """Tells whether a difference in this setting would change what the model computes."""
    bare_key = key.removeprefix("vision ")  # `merge_nested_configs` marks vision_config's keys so.
    # `CUT_SETTINGS`, such as pp_seg_method, only decide where the pipeline is cut into stages.
    if _UNCOMPARED_KEY.fullmatch(bare_key) or key in CUT_SETTINGS:
        return False
    # A source in PyTorch's format may have been saved by a Paddle library, which leaves its runtime
    # settings in the config. The target may omit those, but no others.
    if source.is_pytorch and key not in target_settings:
        return not _is_leftover_runtime_setting(key)
    return True


def _is_leftover_runtime_setting(key: str) -> bool:
    """Tells whether a Paddle library leaves this key in its Hugging Face folders, to no effect."""
    for library in load_libraries().values():
        if not library.saves_as_pytorch:
            continue
        if any(fnmatchcase(key, glob) for glob in library.runtime_settings):
            return True
    return False


def _compare_setting(
    key: str,
    source_readings: list[Settings],
    target_settings: Settings,
    written_in_target: Settings,
    findings: Findings,
) -> None:
    """Records a mismatch. It is only a warning if the value was copied but has no effect."""
    source_values = [reading[key] for reading in source_readings if key in reading]
    target_value = target_settings.get(key)
    if _is_among(target_value, source_values):
        return
    if key in written_in_target and _is_among(written_in_target[key], source_values):
        findings.accept(
            f"warning: the target's config has the source's {key}, {written_in_target[key]}, "
            f"but the target's library computes with {target_value}"
        )
    else:
        findings.differ(f"the config's {key} differs: {source_values[0]} against {target_value}")


def _is_among(value: object, choices: list[object]) -> bool:
    """Tells whether a choice equals the value, or is spelled like it, as two NaNs are."""
    return any(choice == value or str(choice) == str(value) for choice in choices)
