"""Checks that the sizes in a target's config are those of its own tensors.

Libraries store a linear weight either way round, so a width is taken to be the axis that is not
the hidden size. Where the shapes leave a size open, each value that they allow is accepted.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ..conventions.config import of_the_text
from ..conventions.patterns import expert_of
from ..conventions.stacks import is_stacked
from ..errors import either
from ..extract import Extraction
from ..families.catalog import TRANSFORMERS, family_of
from ..model.model import WEIGHT, Adapter, Parameter
from . import views
from .expectations import Expectations
from .findings import Findings
from .threads import Threads

_TABLE = re.compile(r"(.*\.)?(embed_tokens|word_embeddings|wte)\.weight")
_HEAD = re.compile(r"(.*\.)?lm_head\.weight")
_ATTENTION_OUTPUT = re.compile(r".*\.(self_attn\.(o|out)_proj|attn\.c_proj)\.weight")
_KEY_PROJECTION = re.compile(r".*\.self_attn\.k_proj\.weight")
_FUSED_PROJECTION = re.compile(r".*\.self_attn\.qkv_proj\.weight")
_MLP_OUTPUT = re.compile(r".*\d\.(mlp\.down_proj|mlp\.c_proj|linear2)\.weight")
_EXPERT_OUTPUT = re.compile(r".*\.experts\.\d+\.(down_proj|w2)\.weight")
_SHARED_EXPERT_OUTPUT = re.compile(r".*\.shared_expert\.down_proj\.weight")
_POSITIONS = re.compile(r"(.*\.)?(position_embeddings|wpe)\.weight")
_OTHER_TOWER = re.compile(r"vis(ual|ion)|audio")

_OTHER_SPELLINGS = {
    "hidden_size": ("n_embd",),
    "num_hidden_layers": ("n_layer",),
    "num_attention_heads": ("n_head",),
    "intermediate_size": ("n_inner",),
    "max_position_embeddings": ("n_positions",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
}


@dataclass(frozen=True)
class ConfigSize:
    """One setting of a config, beside the values that the tensors allow for it."""

    key: str
    stated: int
    allowed: frozenset[int]

    @property
    def fits(self) -> bool:
        return self.stated in self.allowed


def check_config_sizes(
    source: Extraction,
    target: Extraction,
    expected: Expectations,
    reader: Threads,
    findings: Findings,
) -> set[str]:
    """Returns the keys of the target's config whose values its tensors confirm."""
    source_sizes = _measure_config(source, reader)
    confirmed = set()
    for name, size in _measure_config(target, reader).items():
        if size.fits:
            confirmed.update([name, *_OTHER_SPELLINGS.get(name, ())])
            continue
        was_resized = name == "vocab_size" and expected.vocabulary_size is not None
        if was_resized and expected.vocabulary_size not in _allowed_for(source_sizes.get(name)):
            is_inherited = False
        else:
            is_inherited = _is_inherited(name, size, source, source_sizes.get(name))
        if not is_inherited:
            findings.differ(
                f"the target's config has {size.key}={size.stated}, "
                f"but its tensors show {either(sorted(size.allowed))}"
            )
    return confirmed


def _allowed_for(size: ConfigSize | None) -> frozenset[int]:
    return size.allowed if size else frozenset()


def _is_inherited(
    name: str, size: ConfigSize, source: Extraction, source_size: ConfigSize | None
) -> bool:
    """Tells whether the mismatch may have come with the source's config."""
    if source.model.config is None:  # The conversion took it from --config.
        return True
    if source_size is not None:
        return not source_size.fits
    setting = _find_setting(of_the_text(source.model.config), name)
    if setting is None and name == "tie_word_embeddings" and size.allowed == {True}:
        # A translation spells out the default, also for a model that has no output layer.
        has_head = any(map(_HEAD.fullmatch, source.model.full_keys()))
        family = family_of(source.model, source.job)
        is_tied_by_default = family and family.file.tied and family.file.tied.by_default
        return not (has_head or source.model.has_tied_head or is_tied_by_default)
    return setting is not None and setting[1] == size.stated


def _find_setting(config: dict[str, Any], name: str) -> tuple[str, int] | None:
    for key in (name, *_OTHER_SPELLINGS.get(name, ())):
        if isinstance(config.get(key), int):
            return key, config[key]
    return None


def _measure_config(checkpoint: Extraction, reader: Threads) -> dict[str, ConfigSize]:
    model = checkpoint.model
    if model.config is None or isinstance(
        model, Adapter
    ):  # An adapter's config is its base model's.
        return {}
    config = of_the_text(model.config)
    if "tie_word_embeddings" in model.config:  # The outer setting counts.
        config = config | {"tie_word_embeddings": model.config["tie_word_embeddings"]}
    tensors = _Tensors(checkpoint, config)
    measured = {
        **tensors.measure_tables(),
        **tensors.measure_layers(),
        **tensors.measure_heads(),
        **tensors.measure_mlps(),
        **tensors.measure_tie(reader),
        **tensors.measure_fusion(),
    }
    sizes = {}
    for name, allowed in measured.items():
        setting = _find_setting(config, name)
        if setting and allowed:
            sizes[name] = ConfigSize(*setting, frozenset(allowed))
    return sizes


class _Tensors:
    """The language model's tensors. Each `measure` method returns the values that they allow."""

    def __init__(self, checkpoint: Extraction, config: dict[str, Any]) -> None:
        self.checkpoint = checkpoint
        self.config = config
        self.parameters = {
            key: parameter
            for key, parameter in checkpoint.model.parameters()
            if not _OTHER_TOWER.search(key)
        }
        self.table = self._find_matrix(_TABLE)
        self.hidden_size = self.table.shape[1] if self.table else None

    def _find_matrix(self, pattern: re.Pattern[str]) -> Parameter | None:
        for key, parameter in self.parameters.items():
            if len(parameter.shape) == 2 and pattern.fullmatch(key):
                return parameter
        return None

    def _measure_width(self, pattern: re.Pattern[str]) -> set[int]:
        """Each mp rank has either a part of the first matrix of this kind, or a copy."""
        parameter = self._find_matrix(pattern)
        if parameter is None or self.hidden_size not in parameter.shape:
            return set()
        rows, columns = parameter.shape
        width = columns if rows == self.hidden_size else rows
        return {width, width * parameter.part_count}

    def measure_tables(self) -> dict[str, set[int]]:
        if self.table is None:
            return {}
        rows, hidden_size = self.table.shape
        vocabulary_sizes = {rows * self.table.part_count}
        if rows % self.table.part_count:  # Some models leave such a table whole on every rank.
            vocabulary_sizes.add(rows)
        sizes = {"vocab_size": vocabulary_sizes, "hidden_size": {hidden_size}}
        if positions := self._find_matrix(_POSITIONS):
            sizes["max_position_embeddings"] = {positions.shape[0]}
        return sizes

    def measure_layers(self) -> dict[str, set[int]]:
        blocks = self.checkpoint.job.pipeline.blocks
        if blocks.is_assumed:
            return {}
        # In a Hugging Face folder, the blocks that were found may be those of a vision tower.
        indexes = {
            layer.index
            for layer in self.checkpoint.model.layers
            if any(layer.prefix + p.key in self.parameters for p in layer.parameters)
        }
        count = len(indexes.intersection(blocks.value))
        if not count:
            return {}
        predictors = self.config.get("num_nextn_predict_layers")
        if isinstance(predictors, int):  # They may be numbered among the blocks.
            return {"num_hidden_layers": {count, count - predictors}}
        return {"num_hidden_layers": {count}}

    def measure_heads(self) -> dict[str, set[int]]:
        output_widths = self._measure_width(_ATTENTION_OUTPUT)
        setting = _find_setting(self.config, "num_attention_heads")
        if not output_widths or setting is None or not max(output_widths):
            return {}
        heads = setting[1]
        query_width = max(output_widths)
        sizes = {}
        head_size = self.config.get("v_head_dim") or self.config.get("head_dim")
        if isinstance(head_size, int) and head_size > 0:
            sizes["num_attention_heads"] = {query_width // head_size}
        # Without a head size, the widths still show how many query heads share a key head.
        key_widths = self._measure_width(_KEY_PROJECTION)
        for fused_width in self._measure_width(_FUSED_PROJECTION):
            key_widths.add((fused_width - query_width) // 2)
            key_widths.add((fused_width - 2 * query_width) // 2)  # The queries may have gates.
        key_heads = {width * heads // query_width for width in key_widths}
        sizes["num_key_value_heads"] = {count for count in key_heads if count > 0}
        return sizes

    def measure_mlps(self) -> dict[str, set[int]]:
        experts = defaultdict(set)
        expert_counts = set()
        expert_widths = self._measure_width(_EXPERT_OUTPUT)
        for key, parameter in self.parameters.items():
            if expert := expert_of(key):
                experts[expert[0]].add(expert[1])
            elif is_stacked(key) and len(parameter.shape) == 3:
                expert_counts.add(parameter.shape[0])
                if key.endswith(("down_proj", "weight2")):
                    width = parameter.shape[1]
                    expert_widths.update([width, width * parameter.part_count])
        expert_counts.update(len(numbers) for numbers in experts.values())
        dense_widths = self._measure_width(_MLP_OUTPUT)
        if "moe_intermediate_size" not in self.config:
            dense_widths = dense_widths or expert_widths
        return {
            "intermediate_size": dense_widths,
            "moe_intermediate_size": expert_widths,
            "shared_expert_intermediate_size": self._measure_width(_SHARED_EXPERT_OUTPUT),
            "num_experts": expert_counts,
        }

    def measure_tie(self, reader: Threads) -> dict[str, set[int]]:
        """A model without a head of its own is tied, and one whose head differs is not."""
        if self.table is None or self.checkpoint.model.has_pipeline_keys:
            return {}
        head = self._find_matrix(_HEAD)
        if family := family_of(self.checkpoint.model, self.checkpoint.job):
            head = self.parameters.get(family.head, head)
        if head is None:
            return {"tie_word_embeddings": {True}}
        if WEIGHT not in head.state or WEIGHT not in self.table.state:
            return {}
        table_view = views.view_tensor(reader, self.table.main_tensor)
        head_view = views.view_tensor(reader, head.main_tensor)
        for candidate in (head_view, views.transpose(head_view)):
            if views.are_equal(table_view, candidate):
                return {"tie_word_embeddings": {True, False}}
        return {"tie_word_embeddings": {False}}

    def measure_fusion(self) -> dict[str, set[int]]:
        family = family_of(self.checkpoint.model, self.checkpoint.job)
        if family is None or self.checkpoint.job.library.value == TRANSFORMERS:
            return {}
        sublayers = {part for key in self.parameters for part in key.split(".")}
        flags: dict[str, set[int]] = defaultdict(set)
        for name, rule in family.fusable.items():
            if rule.config_flag:
                flags[rule.config_flag].add(name in sublayers)
        return flags
