"""Finds an adapter's base model for `verify --run`, and sets up PEFT to run a PEFT adapter.

An adapter's config names its base, but text from a checkpoint is never opened as a path. So the
base is the source of a merge, or else the user names it with --base.
"""

from __future__ import annotations

from typing import NamedTuple

from ..changes.adapters import has_base_weights, has_lora
from ..errors import InputError
from ..extract import Extraction, extract
from ..hints import Hints
from ..live.forward.passes import ModelCode
from ..live.forward.transformers_codes import is_of_transformers, make_transformers_code
from ..model.notes import Notes
from ..paths import AnyPath


class Side(NamedTuple):
    """This is one of the two models that are compared."""

    checkpoint: Extraction
    adapter: Extraction | None = None
    """This LoRA is run on the checkpoint."""


def put_adapters_on_base(
    source: Side, target: Side, base_path: AnyPath | None
) -> tuple[Side, Side]:
    """Returns the sides, with the model of --base under each that is an adapter alone."""
    if base_path is None:
        return source, target
    if not _lacks_base(source) and not _lacks_base(target):
        raise InputError("--base is for an adapter without its base, and neither side is one")
    base = extract(base_path, Hints(), Notes(), needs_optimizer=False)
    if has_lora(base.model):
        raise InputError(f"--base {base_path}: expected a model without a LoRA, found one with")
    if _lacks_base(source):
        source = Side(base, source.checkpoint)
    if _lacks_base(target):
        target = Side(base, target.checkpoint)
    return source, target


def _lacks_base(side: Side) -> bool:
    model = side.checkpoint.model
    return has_lora(model) and not has_base_weights(model)


def make_peft_code(side: Side) -> ModelCode | None:
    """Returns the way to run a side that has a PEFT adapter on a base, or None for any other."""
    if side.adapter is None or not is_of_transformers(side.adapter):
        return None
    if not is_of_transformers(side.checkpoint):
        raise InputError(
            f"PEFT runs an adapter only on a Hugging Face folder, and {side.checkpoint.storage} "
            "is none\nConvert it with --dst_layout huggingface, and pass that in its place."
        )
    return make_transformers_code(side.checkpoint, side.adapter)
