"""Checks that the sizes in a target's config are those of its own tensors.

Tensors are recognised by the usual ends of their keys. The table is the word embedding, and the
head is the output layer. A block is a transformer layer. A shape is that of one tensor-parallel
(mp) rank's part. A family is the description of an architecture. An `Extraction` is an indexed
checkpoint: its `model`, and the `job` that saved it. `threads` read tensor data.

Libraries store a linear weight either way round, so a width is taken to be the axis that is not
the hidden size. Where the shapes leave a size open, each value that they allow is accepted.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ..conventions.config import flatten_text_config
from ..conventions.patterns import collect_components, mask_numbers, parse_expert_key
from ..conventions.stacks import is_stacked
from ..errors import list_alternatives
from ..extract import Extraction
from ..families.catalog import TRANSFORMERS, load_job_family
from ..families.classifiers import find_classifier_layer
from ..model.model import WEIGHT, Adapter, Parameter
from . import views
from .expectations import Expectations
from .findings import Findings
from .threads import Threads

# Each pattern matches the key of one kind of weight, in every library's words for it.
_TABLE = re.compile(r"(.*\.)?(embed_tokens|word_embeddings|wte)\.weight")
_HEAD = re.compile(r"(.*\.)?lm_head\.weight")
_ATTENTION_OUTPUT = re.compile(r".*\.(self_attn\.(o|out)_proj|attn\.c_proj)\.weight")
_O_PROJECTION = re.compile(r".*\.self_attn\.o_proj\.weight")
_KEY_PROJECTION = re.compile(r".*\.self_attn\.k_proj\.weight")
_FUSED_PROJECTION = re.compile(r".*\.self_attn\.qkv_proj\.weight")
_MLP_OUTPUT = re.compile(r".*\d\.(mlp\.down_proj|mlp\.c_proj|linear2)\.weight")
_EXPERT_OUTPUT = re.compile(r".*\.experts\.\d+\.(down_proj|w2)\.weight")
_SHARED_EXPERT_OUTPUT = re.compile(r".*\.shared_expert\.down_proj\.weight")
_POSITIONS = re.compile(r"(.*\.)?(position_embeddings|wpe)\.weight")
# These parts have sizes of their own: other towers, and a list of blocks that predict more tokens.
_OTHER_TOWER = re.compile(r"vis(ual|ion)|audio|^mtp\.")

_SYNONYMS = {
    "hidden_size": ("n_embd",),
    "num_hidden_layers": ("n_layer",),
    "num_attention_heads": ("n_head",),
    "intermediate_size": ("n_inner",),
    "max_position_embeddings": ("n_positions",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
}


_AllowedValues = dict[str, set[int]]
"""For the usual key of each setting, these are the values that the tensors allow."""


class _Setting(NamedTuple):
    key: str
    value: int


@dataclass(frozen=True)
class _MeasuredSetting:
    """This is one setting of a config, beside the values that the tensors allow for it."""

    key: str
    value: int
    allowed_values: frozenset[int]

    @property
    def is_confirmed(self) -> bool:
        return self.value in self.allowed_values


def check_config_sizes(
    source: Extraction,
    target: Extraction,
    expected: Expectations,
    threads: Threads,
    findings: Findings,
) -> set[str]:
    """Reports each size in the target's config that does not match the target's tensors.

    A mismatch inherited from the source is ignored, unless the conversion resized the vocabulary.
    `expected` says what the conversion was meant to change.
    Returns the config keys whose values the tensors confirm.
    """
    source_sizes = _measure_config(source, threads)
    confirmed_keys = set()
    for name, size in _measure_config(target, threads).items():
        if size.is_confirmed:
            confirmed_keys.update(_list_synonyms(name))
            continue
        source_size = source_sizes.get(name)
        was_resized = name == "vocab_size" and _was_vocabulary_resized(expected, source_size)
        if was_resized or not _is_mismatch_inherited(name, size, source, source_size):
            findings.differ(
                f"the target's config has {size.key}={size.value}, "
                f"but its tensors show {list_alternatives(sorted(size.allowed_values))}"
            )
    return confirmed_keys


def _list_synonyms(name: str) -> list[str]:
    """Returns all the keys under which a config may have a setting, with the usual one first."""
    return [name, *_SYNONYMS.get(name, ())]


def _was_vocabulary_resized(expected: Expectations, source_size: _MeasuredSetting | None) -> bool:
    """Tells whether the table was padded or trimmed to a size that the source may not have had."""
    if expected.vocabulary_size is None:
        return False
    return source_size is None or expected.vocabulary_size not in source_size.allowed_values


def _is_mismatch_inherited(
    name: str, size: _MeasuredSetting, source: Extraction, source_size: _MeasuredSetting | None
) -> bool:
    """Tells whether a size that the tensors contradict may have come with the source's config."""
    if source.model.config is None:  # The target's config came from --config.
        return True
    if source_size is not None:
        return not source_size.is_confirmed
    source_setting = _find_setting(flatten_text_config(source.model.config), name)
    if source_setting is not None:
        return source_setting.value == size.value
    if name == "tie_word_embeddings" and size.allowed_values == {True}:
        # Converting a config to another library writes the default value explicitly, even for a
        # model that has no head.
        return not _has_any_head(source)
    return False


def _has_any_head(checkpoint: Extraction) -> bool:
    """Tells whether the model has an output layer, either its own or one tied to the table."""
    model = checkpoint.model
    if model.has_tied_head or any(_HEAD.fullmatch(key) for key in model.full_keys()):
        return True
    family = load_job_family(model, checkpoint.job)
    # Some architectures tie the head to the table unless the config says otherwise.
    return bool(family and family.file.tied and family.file.tied.by_default)


def _find_setting(config: dict[str, Any], name: str) -> _Setting | None:
    """Returns the number or flag that a config has under this key or a synonym, if it has one."""
    for key in _list_synonyms(name):
        if isinstance(config.get(key), int):
            return _Setting(key, config[key])
    return None


def _measure_config(checkpoint: Extraction, threads: Threads) -> dict[str, _MeasuredSetting]:
    """Returns the settings that both the config and the tensors show, by their usual keys."""
    model = checkpoint.model
    if model.config is None:
        return {}
    if isinstance(model, Adapter):  # An adapter's config is its base model's.
        return {}
    config = flatten_text_config(model.config)
    if "tie_word_embeddings" in model.config:  # It overrules the one in `text_config`.
        config = config | {"tie_word_embeddings": model.config["tie_word_embeddings"]}
    tensors = _LanguageModelTensors(checkpoint, config)
    allowed_values_by_name = {
        **tensors.measure_tables(),
        **tensors.measure_layers(),
        **tensors.measure_attention_heads(),
        **tensors.measure_mlps(),
        **tensors.measure_tie(threads),
        **tensors.measure_fusion(),
    }
    sizes = {}
    for name, allowed_values in allowed_values_by_name.items():
        setting = _find_setting(config, name)
        if setting and allowed_values:
            sizes[name] = _MeasuredSetting(setting.key, setting.value, frozenset(allowed_values))
    return sizes


@lru_cache(maxsize=1024)
def _is_of_other_tower(general_key: str) -> bool:
    return bool(_OTHER_TOWER.search(general_key))


class _LanguageModelTensors:
    """These are a checkpoint's tensors, without those of any vision or audio tower.

    Each public method returns the values that they allow for some of the config's settings.
    """

    def __init__(self, checkpoint: Extraction, config: dict[str, Any]) -> None:
        self.checkpoint = checkpoint
        self.config = config
        self.parameters = {
            key: parameter
            for key, parameter in checkpoint.model.parameters()
            if not _is_of_other_tower(mask_numbers(key))
        }
        self._first_matrices: dict[str, tuple[str, Parameter]] = {}
        """Of the matrices whose keys differ only in their numbers, this has the first."""
        for key, parameter in self.parameters.items():
            if len(parameter.shape) == 2:
                self._first_matrices.setdefault(mask_numbers(key), (key, parameter))
        self.table = self._find_matrix(_TABLE)
        self.hidden_size = self.table.shape[1] if self.table else None

    def _find_matrix(self, pattern: re.Pattern[str]) -> Parameter | None:
        for key, parameter in self._first_matrices.values():
            if pattern.fullmatch(key):
                return parameter
        return None

    def _measure_width(self, pattern: re.Pattern[str]) -> set[int]:
        """Returns the widths that the first matrix of this kind may have as a whole.

        There are two, since each mp rank has either a part of the matrix or a copy of it.
        """
        parameter = self._find_matrix(pattern)
        if parameter is None or self.hidden_size not in parameter.shape:
            return set()
        rows, columns = parameter.shape
        width = columns if rows == self.hidden_size else rows
        return {width, width * parameter.part_count}

    def _is_replicated(self, pattern: re.Pattern[str]) -> bool:
        """Tells whether the family gives every mp rank the whole of such a matrix."""
        family = load_job_family(self.checkpoint.model, self.checkpoint.job)
        if family is None:
            return False
        keys = [key for key, _ in self._first_matrices.values() if pattern.fullmatch(key)]
        matches = [family.match(key) for key in keys]
        return any(match and match.rule.split == "replicated" for match in matches)

    def measure_tables(self) -> _AllowedValues:
        if self.table is None:
            return {}
        rows, hidden_size = self.table.shape
        vocabulary_sizes = {rows * self.table.part_count}
        if rows % self.table.part_count:  # A table that mp does not divide may be left whole.
            vocabulary_sizes.add(rows)
        if self._is_replicated(_TABLE):
            vocabulary_sizes = {rows}
        sizes = {"vocab_size": vocabulary_sizes, "hidden_size": {hidden_size}}
        positions = self._find_matrix(_POSITIONS)
        if positions:
            sizes["max_position_embeddings"] = {positions.shape[0]}
        return sizes

    def measure_layers(self) -> _AllowedValues:
        blocks = self.checkpoint.job.pipeline.blocks  # Its `.value` is the blocks' layer indexes.
        if blocks.is_assumed:  # Which layers are blocks is a guess, so their count proves nothing.
            return {}
        # In a Hugging Face folder, the blocks that were found may be those of a vision tower.
        language_layer_indexes = set()
        for layer in self.checkpoint.model.layers:
            keys = (layer.prefix + parameter.key for parameter in layer.parameters)
            if any(key in self.parameters for key in keys):
                language_layer_indexes.add(layer.index)
        block_count = len(language_layer_indexes.intersection(blocks.value))
        if not block_count:
            return {}
        # The layers for multi-token prediction may be numbered among the blocks.
        mtp_count = self.config.get("num_nextn_predict_layers")
        mtp_count = self.config.get("mtp_num_hidden_layers") or mtp_count
        if isinstance(mtp_count, int):
            return {"num_hidden_layers": {block_count, block_count - mtp_count}}
        return {"num_hidden_layers": {block_count}}

    def measure_attention_heads(self) -> _AllowedValues:
        # Where a model has both, `out_proj` is of linear attention, which has heads of its own.
        widths = self._measure_width(_O_PROJECTION) or self._measure_width(_ATTENTION_OUTPUT)
        choose_width = min if self._is_replicated(_O_PROJECTION) else max
        query_width = choose_width(widths, default=0)
        head_count = _find_setting(self.config, "num_attention_heads")
        if not query_width or head_count is None:
            return {}
        sizes = {}
        head_size = self.config.get("v_head_dim") or self.config.get("head_dim")
        if isinstance(head_size, int) and head_size > 0:
            sizes["num_attention_heads"] = {query_width // head_size}
        # Without a head size, the widths still show how many query heads share a key head.
        key_widths = self._measure_key_widths(query_width)
        key_head_counts = {width * head_count.value // query_width for width in key_widths}
        sizes["num_key_value_heads"] = {count for count in key_head_counts if count > 0}
        return sizes

    def _measure_key_widths(self, query_width: int) -> set[int]:
        """Returns the widths that the projection of the attention's keys may have."""
        key_widths = self._measure_width(_KEY_PROJECTION)
        for fused_width in self._measure_width(_FUSED_PROJECTION):
            # The fused width is q + k + v, and k is as wide as v.
            key_widths.add((fused_width - query_width) // 2)
            key_widths.add((fused_width - 2 * query_width) // 2)  # Gates make q twice as wide.
        return key_widths

    def measure_mlps(self) -> _AllowedValues:
        """Returns the widths of the dense and the expert MLPs, and the number of experts."""
        expert_numbers_by_prefix = defaultdict(set)
        expert_counts = set()
        expert_widths = self._measure_width(_EXPERT_OUTPUT)
        for key, parameter in self.parameters.items():
            expert = parse_expert_key(key)
            if expert:
                prefix, number = expert  # The prefix is like `layers.3.mlp.experts.`.
                expert_numbers_by_prefix[prefix].add(number)
            elif is_stacked(key) and len(parameter.shape) == 3:
                # One tensor holds a matrix for each of the layer's experts.
                expert_count, rows, columns = parameter.shape
                if rows == self.hidden_size:  # PyTorch may hold each matrix as [out, in].
                    rows = columns
                expert_counts.add(expert_count)
                if key.endswith(("down_proj", "weight2")):
                    expert_widths.update([rows, rows * parameter.part_count])
        expert_counts.update(len(numbers) for numbers in expert_numbers_by_prefix.values())
        dense_widths = self._measure_width(_MLP_OUTPUT)
        if not dense_widths and "moe_intermediate_size" not in self.config:
            dense_widths = expert_widths  # Such a config's intermediate_size is the experts'.
        return {
            "intermediate_size": dense_widths,
            "moe_intermediate_size": expert_widths,
            "shared_expert_intermediate_size": self._measure_width(_SHARED_EXPERT_OUTPUT),
            "num_experts": expert_counts,
        }

    def measure_tie(self, threads: Threads) -> _AllowedValues:
        """Returns the values of tie_word_embeddings that the tensors allow.

        A missing head must be tied, and a head that differs from the table cannot be. A head that
        equals the table may be either.
        """
        # A pipeline's keys, such as `5.weight`, need not name the head, so it could seem missing.
        if self.table is None or self.checkpoint.model.has_pipeline_keys:
            return {}
        head = self._find_matrix(_HEAD)
        family = load_job_family(self.checkpoint.model, self.checkpoint.job)
        if family:
            head = self.parameters.get(family.head, head)
        if head is None and find_classifier_layer(self.parameters, family):
            return {}  # A classifier has no head, whatever its config says.
        if head is None:
            return {"tie_word_embeddings": {True}}
        if WEIGHT not in head.state or WEIGHT not in self.table.state:
            return {}  # Only optimizer state was saved, so there are no weights to compare.
        table_view = views.view_tensor(threads, self.table.main_tensor)
        head_view = views.view_tensor(threads, head.main_tensor)
        for candidate in (head_view, views.transpose(head_view)):
            if views.are_equal(table_view, candidate):
                return {"tie_word_embeddings": {True, False}}
        return {"tie_word_embeddings": {False}}

    def measure_fusion(self) -> _AllowedValues:
        """Infers flags such as fuse_attention_qkv from which fused sublayers exist.

        These are options of Paddle's libraries, so a transformers checkpoint is not checked.
        """
        family = load_job_family(self.checkpoint.model, self.checkpoint.job)
        if family is None or self.checkpoint.job.library.value == TRANSFORMERS:
            return {}
        sublayers = collect_components(self.parameters)
        flags: _AllowedValues = defaultdict(set)
        for fused_sublayer, rule in family.fusable.items():  # An example is `qkv_proj`.
            if rule.config_flag:  # This config key turns the fusion on.
                flags[rule.config_flag].add(fused_sublayer in sublayers)
        return flags
