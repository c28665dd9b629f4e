"""This module decides whether a checkpoint that is being read holds a full model or a LoRA."""

from __future__ import annotations

from ...formats.json_file import read_json
from ...model.model import Adapter, FullModel
from .source import Source

LORA_CONFIG = "lora_config.json"


def make_empty_model(
    source: Source, has_adapter_files: bool, settings_name: str = LORA_CONFIG
) -> FullModel | Adapter:
    """Returns an empty model of the type that the checkpoint holds.

    `source` has the checkpoint's files, and a *layout* is one way to arrange and name such files.

    A checkpoint is a LoRA job's if it has LoRA settings, or if its tensor files have the names that
    its layout gives to an adapter's. `settings_name` is the layout's file for those settings.

    Keys such as `lora_A` do not decide the type here, since a model of the user's own may have
    them too. Some target layouts name a LoRA's files differently from a full model's. For those
    layouts only, `changes.lora_jobs` may later override this type, based on the keys.
    """
    settings = None
    if settings_name != LORA_CONFIG and LORA_CONFIG in source.files:
        # This layout has its own settings file, so Paddle's lora_config.json is a stale leftover.
        # A file that is never read gets copied to the target, so we read it and drop the content.
        source.read(LORA_CONFIG, read_json)
    if settings_name in source.files:
        settings = source.read(settings_name, read_json)
    if settings is None and not has_adapter_files:
        return FullModel()
    return Adapter(settings=settings or {})
