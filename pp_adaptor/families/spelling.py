"""Says which weight of the architecture a checkpoint's key means, whatever library saved it.

A plain key is the family's own, under the root `model`. A plain linear weight is [in, out].
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..conventions import patterns
from ..conventions.config import Config, heads_of, of_the_text, tie_setting
from ..conventions.fused import named
from ..model.job import Job
from ..model.model import Heads, Layer, Model
from ..model.rule import FusedOrder
from .catalog import ROOT, TRANSFORMERS
from .entries import unpipelined_keys
from .family import HEAD, Family
from .schema import HuggingFace


class Fusion(NamedTuple):
    order: FusedOrder
    parts: list[str]
    """Their plain keys."""


@dataclass(frozen=True)
class Spelling:
    family: Family | None
    """Without one, keys stay as they are."""
    is_pytorch: bool
    heads: Heads | None = None
    first_block: int = 0
    missing_root: str = ""
    is_tied: bool | None = None
    """Whether Paddle's output layer is the word table. It is None where nothing says."""
    head_has_word_rows: bool | None = None
    """Whether Paddle's output layer is [vocabulary, hidden], where its shape shows that."""

    @property
    def _spec(self) -> HuggingFace | None:
        return self.family.plain.file.huggingface if self.family else None

    @property
    def head(self) -> str:
        """The plain key of the output layer."""
        return self.family.plain.head if self.family else HEAD

    @property
    def table(self) -> str | None:
        """The plain key of the word table, in a family that can tie it."""
        file = self.family.plain.file if self.family else None
        return _under(ROOT, file.root, file.tied.table) if file and file.tied else None

    def plain(self, key: str) -> str:
        family, spec = self.family, self._spec
        if family is None:
            return key
        if not self.is_pytorch:
            pairs = [(own, plain) for plain, own in reversed(family.build.keys.items())]
            pairs += [(family.build.extra_block, "")] * bool(family.build.extra_block)
            key = _shifted(patterns.renamed(key, pairs), -self.first_block)
        # PaddleFormers saves the adapter of a model that sees images under transformers' keys.
        if spec and (self.is_pytorch or spec.aliases):
            head_module = patterns.renamed(self.head, spec.keys.items()).removesuffix("weight")
            root = "" if key.startswith(head_module) else self.missing_root
            pairs = [*spec.aliases.items(), *((b, a) for a, b in reversed(spec.keys.items()))]
            key = patterns.renamed(root + key, pairs)
        return _under(ROOT, family.file.root, key)

    def own(self, key: str) -> str:
        """The other way. In PyTorch it gives the key that the module has in memory."""
        family, spec = self.family, self._spec
        if family is None:
            return key
        key = _under(family.file.root, ROOT, key)
        if self.is_pytorch and spec:
            pairs = [*spec.keys.items(), *((b, a) for a, b in reversed(spec.aliases.items()))]
            return patterns.renamed(key, pairs)
        return _shifted(patterns.renamed(key, family.build.keys.items()), self.first_block)

    def module(self, key: str) -> str:
        """The sublayer that holds the weight of this plain key, as `own` spells it."""
        return self.own(key).removesuffix(".weight")

    def is_turned(self, key: str) -> bool | None:
        """Whether the matrix of this plain key is held as [out, in]. None if nothing says."""
        family, spec = self.family, self._spec
        if not self.is_pytorch:
            if family and key == self.head:
                return self._is_paddles_head_turned(family)
            return family is not None and patterns.is_among(family.build.untransposed, key)
        if family is None or spec is None or family.plain.match(key) is None:
            return None
        return key == self.head or patterns.is_among(spec.transposed, key)

    def _is_paddles_head_turned(self, family: Family) -> bool:
        if self.head_has_word_rows is not None:
            return self.head_has_word_rows
        if self.is_tied:
            return True
        match = family.plain.match(self.head)
        return match.rule.split != "column" if match else family.library.head == "vocab_by_hidden"

    def is_table(self, key: str) -> bool:
        """Whether this plain key is that of the word table."""
        tied = self.family.plain.file.tied if self.family else None
        usual = ".".join(tied.table.split(".")[-2:]) if tied else "embed_tokens.weight"
        return key.endswith(usual)

    def fusion(self, key: str) -> Fusion | None:
        """What the tensor of this plain key fuses, if it is fused."""
        family, spec = self.family, self._spec
        whole = next(iter(family.fused_among([key])), None) if family else None
        if family is None or whole is None:
            return None
        rule = family.fusable[whole]
        order = spec.fused.get(whole) if self.is_pytorch and spec else rule.order(self.heads)
        parts = [patterns.renamed(key, [(whole, part)]) for part in rule.parts]
        return Fusion(named(order), parts) if order else None


def _under(root: str, old: str, key: str) -> str:
    return root + key.removeprefix(old) if root and old and key.startswith(f"{old}.") else key


def _shifted(key: str, shift: int) -> str:
    return (
        re.sub(r"(?<=\.layers\.)\d{1,9}", lambda n: str(int(n[0]) + shift), key) if shift else key
    )


def spelling_of(model: Model, job: Job, family: Family | None) -> Spelling:
    if job.library.value != TRANSFORMERS:
        config = {} if model.has_pipeline_keys else model.config or {}
        shift = config.get(family.library.first_block) if family else 0
        spelling = Spelling(family, False, model.heads, shift if isinstance(shift, int) else 0)
        return _describe_head(spelling, model, job)
    spec = family.plain.file.huggingface if family else None
    if family is None or spec is None:
        return Spelling(None, True)
    root = next(iter(spec.keys.values()), family.file.root).partition(".")[0] + "."
    has_root = spec.aliases or any(key.startswith(root) for key in model.full_keys())
    heads = model.heads or _heads_under_their_keys(model.config or {}, spec)
    return Spelling(family, True, heads, missing_root="" if has_root else root)


def is_tied_by_config(config: Config | None, family: Family | None) -> bool | None:
    """Returns whether Paddle's model is built tied, or None if nothing says."""
    if family is None or family.file.tied is None:
        return None
    if family.is_always_tied:
        return True
    if config is None:
        return None
    setting = tie_setting(config)
    if setting is None and family.file.tied.by_default:
        return True
    return setting


def _describe_head(spelling: Spelling, model: Model, job: Job) -> Spelling:
    """A library holds a tied output layer as the table, and may hold an untied one transposed."""
    if model.has_pipeline_keys:
        return replace(spelling, is_tied=any(layer.shared_name for layer in model.layers) or None)
    outer_layers = [layer for layer in model.layers if layer.index not in job.pipeline.blocks.value]
    outer = {spelling.plain(key): p for key, p in model.replace_layers(outer_layers).parameters()}
    head = outer.get(spelling.head)
    table = next((p for key, p in outer.items() if spelling.is_table(key)), None)

    is_tied = model.has_tied_head or is_tied_by_config(model.config, spelling.family)
    if table and head and head.name and not head.tied_to:
        is_tied = False  # Two tensor names are two tensors.
    hidden = table.shape[-1] if table else of_the_text(model.config or {}).get("hidden_size")
    has_word_rows = None
    if head and len(head.shape) == 2 and head.shape.count(hidden or 0) == 1:
        has_word_rows = head.shape[1] == hidden
    return replace(spelling, is_tied=is_tied, head_has_word_rows=has_word_rows)


def _heads_under_their_keys(config: Config, spec: HuggingFace) -> Heads | None:
    return heads_of(
        {key.key: config.get(key.theirs) for key in spec.config if key.theirs}, None, None
    )


def plain_keys(model: Model, job: Job, spelling: Spelling) -> dict[str, str]:
    """For each full key. Every use of a pipeline's shared layer has the key of the first."""
    family = spelling.family
    if not model.has_pipeline_keys or family is None or not family.file.pipeline:
        return {key: spelling.plain(key) for key in model.full_keys()}
    listed = unpipelined_keys(model, job.pipeline.blocks.value, family)

    def pairs(layer: Layer) -> list[tuple[str, str]]:
        own = zip(layer.parameters, listed.get(layer.index, ()))
        return [(layer.prefix + p.key, spelling.plain(key)) for p, key in own]

    found = dict(pair for layer in model.layers for pair in pairs(layer))
    return {key: found.get(key, key) for key in model.full_keys()}
