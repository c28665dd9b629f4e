"""Refuses a config.json that does not belong to the same model as the weights.

With such a config, transformers would give random values to the weights that it cannot find. A
*family* is a YAML description of an architecture, and a *block* is a transformer layer.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..conventions import patterns
from ..conventions.config import flatten_text_config
from ..conventions.experts import count_experts_by_list, read_expert_count
from ..errors import PASS_THE_RIGHT_CONFIG, Problems
from ..families.family import Family
from ..families.splits import Splits
from ..model.model import Model


class _SizeComparison(NamedTuple):
    """This is one of the model's sizes, as the config states it and as the weights show it."""

    label: str
    in_config: object
    in_weights: int | None


def refuse_mismatched_config(model: Model, family: Family) -> None:
    """Refuses a config whose sizes or model type do not fit the weights.

    The model's keys must be spelled as in the family's file, without a library's renamings. The
    size of the vocabulary is not compared, since a job may well have padded it.
    """
    problems = Problems()
    for label, in_config, in_weights in _compare_sizes(model, family):
        if isinstance(in_config, int) and in_weights not in (None, in_config):
            problems.add(
                f"the config's {label} is {in_config}, but the weights have {in_weights}\n"
                f"{PASS_THE_RIGHT_CONFIG}"
            )
    for norm in _find_missing_norms(model, family):
        problems.add(
            f"a {family.name} model has {norm}, but this one has not\n{PASS_THE_RIGHT_CONFIG}"
        )
    expert_count = read_expert_count(model.config)
    saved_counts = set(count_experts_by_list(model.full_keys()).values())
    if expert_count and saved_counts - {expert_count}:
        problems.add(
            f"the config has {expert_count} experts, but a layer has {min(saved_counts)}\n"
            f"If each rank numbers its own from 0, pass --src_experts local. If not: "
            f"{PASS_THE_RIGHT_CONFIG}"
        )
    problems.raise_any()


def _compare_sizes(model: Model, family: Family) -> Iterator[_SizeComparison]:
    config = flatten_text_config(model.config or {})  # A nested text_config overrides the rest.
    hidden_size = Splits(model, family).hidden_size  # This is the embedding table's width.
    yield _SizeComparison("hidden_size", config.get("hidden_size"), hidden_size)

    mlp_width = _find_input_width(model, "mlp.down_proj")
    yield _SizeComparison("intermediate_size", config.get("intermediate_size"), mlp_width)

    head_size = config.get("v_head_dim") or config.get("head_dim")
    if model.heads and isinstance(head_size, int):
        yield _SizeComparison(
            "number of heads times their size",
            model.heads.query * head_size,
            _find_input_width(model, "self_attn.o_proj"),
        )


def _find_input_width(model: Model, sublayer: str) -> int | None:
    """Returns the width that this linear layer takes, in the first block that has it."""
    pattern = f"layers.*.{sublayer}.weight"
    for key, parameter in model.parameters():
        if patterns.find_in_key(pattern, key) and len(parameter.shape) == 2:
            return parameter.shape[0]  # The weight is [in, out].
    return None


def _find_missing_norms(model: Model, family: Family) -> Iterator[str]:
    """Yields the norms that every model of the family has, and that this one lacks.

    A family's signature lists the keys by which it is recognised. In a line of it, | separates
    alternatives, and ! marks a key that must be absent. Only the lines that name a norm apply
    to every model: the others depend on the config's options, or on the library.
    """
    # Masking the numbers makes one pattern of the same key in every block.
    key_patterns = {patterns.mask_numbers(key) for key in model.full_keys()}
    for line in family.file.signature:
        if "norm" not in line or "!" in line:
            continue
        alternatives = [alternative.strip() for alternative in line.split("|")]
        if not any(patterns.has_any_pattern(alternatives, key) for key in key_patterns):
            yield alternatives[0]
