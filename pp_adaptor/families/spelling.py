"""This module translates between a checkpoint's keys and library-independent ones.

Libraries call the same weight by different keys, and differ in which weights they transpose or
fuse. A *spelling* is one checkpoint's way of doing all that. Two checkpoints are compared through
*plain keys*. Those are the keys of the *family*, the YAML description of the architecture, with
`model` as their *root*, or first component. A plain linear weight is [in, out].

The *head* is the output layer, the *table* is the word embedding, and a *block* is a transformer
layer. `family.build` says what the checkpoint's library does differently from the family's file,
and `family.plain` is the family without that library's renamings. `family.match(key)` finds the
family's rule for a weight, which says how tensor parallelism splits it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..conventions import patterns
from ..conventions.config import Config, flatten_text_config, read_head_counts, read_tie_setting
from ..conventions.fused import resolve_order_alias
from ..errors import InputError
from ..model.job import Job
from ..model.model import Heads, Model, Parameter
from ..model.rule import FusedOrder
from .catalog import TRANSFORMERS
from .classifiers import is_classifier_key
from .composing import replace_key_root
from .entries import find_unpipelined_keys
from .family import HEAD_KEY, Family
from .schema import PLAIN_ROOT, HuggingFace

# This matches the number that follows `.layers.` in a key.
_BLOCK_NUMBER = re.compile(r"(?<=\.layers\.)\d{1,9}")
_USUAL_TABLE_ENDING = "embed_tokens.weight"


class Fusion(NamedTuple):
    """A fusion says which weights one tensor holds side by side, and in which order."""

    order: FusedOrder
    parts: list[str]
    """These are the plain keys of those weights."""


@dataclass(frozen=True)
class Spelling:
    """A spelling translates between one checkpoint's own keys and plain keys."""

    family: Family | None
    """Without a family, keys stay as they are."""
    is_pytorch: bool
    """This is set for a model in the form of Hugging Face's transformers."""
    heads: Heads | None = None
    """These are the numbers of attention heads, on which a fused order may depend."""
    block_offset: int = 0
    """The checkpoint's blocks are numbered from here, and the plain ones from 0."""
    missing_root: str = ""
    """The keys lack this prefix, as LlamaModel saves without the `model.` of LlamaForCausalLM."""
    is_tied: bool | None = None
    """This says whether Paddle's head is the word table. It is None where nothing shows it."""
    head_is_vocab_first: bool | None = None
    """This says whether Paddle's head is [vocabulary, hidden], where its shape shows that."""

    @property
    def _huggingface(self) -> HuggingFace | None:
        return self.family.plain.file.huggingface if self.family else None

    @property
    def output_layer_key(self) -> str:
        """This is the plain key of the output layer."""
        return self.family.plain.head if self.family else HEAD_KEY

    @property
    def word_table_key(self) -> str | None:
        """This is the plain key of the word table, in a family that can tie it."""
        if self.family is None:
            return None
        file = self.family.plain.file
        if file.tied is None:
            return None
        return replace_key_root(file.tied.table, file.root, PLAIN_ROOT)

    def make_plain_key(self, key: str) -> str:
        """Returns the plain key for one of the checkpoint's own."""
        if self.family is None:
            return key
        if not self.is_pytorch:
            build = self.family.build
            replacements = _invert_replacements(build.keys)
            # A multi-token prediction layer may wrap its block in a component that plain keys lack.
            if build.mtp_block_key:
                replacements.append((build.mtp_block_key, ""))
            key = patterns.replace_patterns(key, replacements)
            key = _shift_block_number(key, -self.block_offset)
        huggingface = self._huggingface
        # Aliases are other forms of transformers' keys, as vision-language models have them.
        # PaddleFormers saves such a model's adapters under transformers' keys, so those need
        # translating although they are not PyTorch's.
        if huggingface and (self.is_pytorch or huggingface.aliases):
            key = self._translate_from_transformers(key, huggingface)
        return replace_key_root(key, self.family.file.root, PLAIN_ROOT)

    def _translate_from_transformers(self, key: str, huggingface: HuggingFace) -> str:
        head_key = patterns.replace_patterns(self.output_layer_key, huggingface.keys.items())
        is_head_parameter = key.startswith(head_key.removesuffix("weight"))
        if not is_head_parameter:  # The head lies outside the root.
            key = self.missing_root + key
        key = patterns.replace_patterns(key, huggingface.aliases.items())
        return patterns.replace_patterns(key, _invert_replacements(huggingface.keys))

    def spell_key(self, plain_key: str) -> str:
        """Returns the checkpoint's own key. For PyTorch, that is the loaded model's key."""
        if self.family is None:
            return plain_key
        key = replace_key_root(plain_key, PLAIN_ROOT, self.family.file.root)
        huggingface = self._huggingface
        if self.is_pytorch and huggingface:
            key = patterns.replace_patterns(key, huggingface.keys.items())
            return patterns.replace_patterns(key, _invert_replacements(huggingface.aliases))
        # The shift comes first, since a library may call a vision tower's blocks `layers` too.
        key = _shift_block_number(key, self.block_offset)
        return patterns.replace_patterns(key, self.family.build.keys.items())

    def spell_module(self, plain_key: str) -> str:
        """Returns the checkpoint's own key for the sublayer that holds a weight."""
        return self.spell_key(plain_key).removesuffix(".weight")

    def is_transposed(self, plain_key: str) -> bool | None:
        """Returns whether the checkpoint holds a matrix as [out, in], or None if nothing says."""
        if not self.is_pytorch:
            if self.family is None:
                return False
            if plain_key == self.output_layer_key:
                return self._is_paddle_head_transposed(self.family)
            # Paddle's linear weights are [in, out]. `untransposed` lists those that keep
            # PyTorch's [out, in].
            out_in_patterns = self.family.build.untransposed
            return patterns.has_any_pattern(out_in_patterns, plain_key)
        huggingface = self._huggingface
        if self.family is None or huggingface is None:
            return None
        if self.family.plain.match(plain_key) is None:  # The family has no rule for this key.
            return None
        if is_classifier_key(plain_key, self.family):
            return True
        return plain_key == self.output_layer_key or patterns.has_any_pattern(
            huggingface.transposed, plain_key
        )

    def _is_paddle_head_transposed(self, family: Family) -> bool:
        """Returns whether the head is [vocabulary, hidden], by the best evidence that there is."""
        if self.head_is_vocab_first is not None:
            return self.head_is_vocab_first
        if self.is_tied:
            return True
        match = family.plain.match(self.output_layer_key)
        if match:
            # A head is split by its vocabulary, so a split by column means [hidden, vocabulary].
            return match.rule.split != "column"
        return family.library.head == "vocab_by_hidden"

    def is_table(self, plain_key: str) -> bool:
        """Returns whether a plain key is that of the word table, or of a copy of it."""
        tied = self.family.plain.file.tied if self.family else None
        if tied is None:
            return plain_key.endswith(_USUAL_TABLE_ENDING)
        sublayer_and_leaf = tied.table.split(".")[-2:]
        return plain_key.endswith(".".join(sublayer_and_leaf))

    def find_fusion(self, plain_key: str) -> Fusion | None:
        """Returns what the tensor of a plain key fuses, or None if it is not fused here."""
        if self.family is None:
            return None
        fused_names = self.family.find_fused_sublayers([plain_key])
        if not fused_names:
            return None
        fused_name = fused_names.pop()
        rule = self.family.fusable[fused_name]
        huggingface = self._huggingface
        if self.is_pytorch and huggingface:
            order = huggingface.fused.get(fused_name)
        else:
            order = rule.choose_fused_order(self.heads)
        if order is None:
            return None
        parts = [patterns.replace_patterns(plain_key, [(fused_name, part)]) for part in rule.parts]
        return Fusion(resolve_order_alias(order), parts)

    def refuse_rearranged_weights(self, plain_keys: Iterable[str]) -> None:
        """Refuses to take a LoRA to or from this spelling, if it adapts a rearranged weight."""
        if self.family is None or self.is_pytorch:
            return
        rearranged = []
        for rearrangement in self.family.build.rearranged:
            rearranged += rearrangement.plain + rearrangement.built
        for key in sorted(plain_keys):
            fusion = self.find_fusion(key)
            part_keys = fusion.parts if fusion else [key]
            if any(patterns.has_any_pattern(rearranged, part_key) for part_key in part_keys):
                raise InputError(
                    f"the adapter changes {key}, which {self.family.library.title} holds in an "
                    "order of its own\nMerge it into a base of the library that trained it, and "
                    "convert the result."
                )


def _invert_replacements(replacements: dict[str, str]) -> list[tuple[str, str]]:
    """Returns the pairs that undo these replacements of patterns, the last one first."""
    return [(new, old) for old, new in reversed(replacements.items())]


def _shift_block_number(key: str, shift: int) -> str:
    if shift == 0:
        return key
    return _BLOCK_NUMBER.sub(lambda match: str(int(match.group()) + shift), key)


def find_spelling(model: Model, job: Job, family: Family | None) -> Spelling:
    """Returns the spelling of a checkpoint."""
    if job.library.value == TRANSFORMERS:
        return _find_transformers_spelling(model, family)
    # A library may add a config value to each block's number. Pipeline keys, such as `33.weight`,
    # have no `layers.N` to shift.
    block_offset = 0
    if family and model.config and not model.has_pipeline_keys:
        setting = model.config.get(family.library.block_offset_setting)
        if isinstance(setting, int):
            block_offset = setting
    spelling = Spelling(family, is_pytorch=False, heads=model.heads, block_offset=block_offset)
    return _infer_head_tie_and_axes(spelling, model, job)


def _find_transformers_spelling(model: Model, family: Family | None) -> Spelling:
    huggingface = family.plain.file.huggingface if family else None
    if family is None or huggingface is None:
        return Spelling(family=None, is_pytorch=True)
    # `huggingface.keys` maps Paddle's patterns to transformers', and its first value starts with
    # transformers' root. If that map is empty, the root is the family's own.
    translated_keys = list(huggingface.keys.values()) or [family.file.root]
    root, _, _ = translated_keys[0].partition(".")
    root_prefix = f"{root}."
    has_root = any(key.startswith(root_prefix) for key in model.full_keys())
    # The keys of a model with aliases may start in several ways, so no prefix counts as missing.
    missing_root = "" if has_root or huggingface.has_several_roots else root_prefix
    heads = model.heads or _read_heads_by_transformers_keys(model.config or {}, huggingface)
    return Spelling(family, is_pytorch=True, heads=heads, missing_root=missing_root)


def _read_heads_by_transformers_keys(config: Config, huggingface: HuggingFace) -> Heads | None:
    """Returns the head counts from a config that has other keys for them, as GPT-2's `n_head`."""
    paddle_config = {}
    for setting in huggingface.config:
        if setting.transformers_key:
            paddle_config[setting.key] = config.get(setting.transformers_key)
    return read_head_counts(paddle_config, given_query=None, given_kv=None)


def is_tied_by_config(config: Config | None, family: Family | None) -> bool | None:
    """Returns whether Paddle's model is built with its head tied, or None if nothing says."""
    if family is None or family.file.tied is None:
        return None
    if family.is_always_tied:
        return True
    if config is None:
        return None
    setting = read_tie_setting(config)
    if setting is None and family.file.tied.by_default:
        return True
    return setting


def _infer_head_tie_and_axes(spelling: Spelling, model: Model, job: Job) -> Spelling:
    """Returns the spelling with the head's tie and axis order, inferred from a Paddle model.

    A tied head is [vocabulary, hidden], like the table. An untied one may be the transpose.
    """
    if model.has_pipeline_keys:
        # Keys such as `33.weight` do not name the head. But a pipeline ties it through a shared
        # layer (a SharedLayerDesc), so such a layer implies a tie.
        if any(layer.shared_name for layer in model.layers):
            return replace(spelling, is_tied=True)
        return spelling

    outer_parameters = _collect_outer_parameters(spelling, model, job)
    head = outer_parameters.get(spelling.output_layer_key)
    tables = [parameter for key, parameter in outer_parameters.items() if spelling.is_table(key)]

    is_tied = _infer_tie(model, spelling.family, head, has_table=bool(tables))
    if tables:
        hidden_size = tables[0].shape[-1]
    else:
        hidden_size = flatten_text_config(model.config or {}).get("hidden_size") or 0
    return replace(
        spelling, is_tied=is_tied, head_is_vocab_first=_infer_vocab_first(head, hidden_size)
    )


def _collect_outer_parameters(spelling: Spelling, model: Model, job: Job) -> dict[str, Parameter]:
    """Returns the parameters that lie outside the transformer blocks, by their plain keys."""
    outer_layers = [layer for layer in model.layers if layer.index not in job.pipeline.blocks.value]
    outer_parameters = {}
    for key, parameter in model.replace_layers(outer_layers).parameters():
        outer_parameters[spelling.make_plain_key(key)] = parameter
    return outer_parameters


def _infer_tie(
    model: Model, family: Family | None, head: Parameter | None, has_table: bool
) -> bool | None:
    """Returns whether the head is the word table, by the tensors or else by the config."""
    if has_table and head and head.name and not head.tied_to:
        # Both are stored, and the head has a Paddle tensor name (such as `linear_6.w_0`) without
        # being an alias of another key. So they are separate tensors.
        return False
    if model.has_tied_head:
        return True
    return is_tied_by_config(model.config, family)


def _infer_vocab_first(head: Parameter | None, hidden_size: int) -> bool | None:
    """Returns whether the head is [vocabulary, hidden], or None if its shape does not tell."""
    if head is None or len(head.shape) != 2 or head.shape.count(hidden_size) != 1:
        return None
    _, columns = head.shape
    return columns == hidden_size


def find_plain_keys(model: Model, job: Job, spelling: Spelling) -> dict[str, str]:
    """Returns the plain key for each of the model's full keys.

    A full key is the state-dict key: the layer's prefix plus the parameter's key. A pipeline's
    shared layer has the same full keys at each use, and gets the plain keys of its first use.
    """
    family = spelling.family
    # Pipeline keys, such as `33.weight`, can be translated only if the family lists the entries of
    # its pipeline. Any other key is translated on its own.
    if not model.has_pipeline_keys or family is None or not family.file.pipeline:
        return {key: spelling.make_plain_key(key) for key in model.full_keys()}
    keys_by_index = find_unpipelined_keys(model, job.pipeline.blocks.value, family)
    plain_key_by_key = {}
    for layer in model.layers:
        for parameter, key in zip(layer.parameters, keys_by_index.get(layer.index, [])):
            plain_key_by_key[layer.prefix + parameter.key] = spelling.make_plain_key(key)
    return {key: plain_key_by_key.get(key, key) for key in model.full_keys()}
