"""Says which weight of the architecture a checkpoint's key means, whatever library saved it.

A plain key is the family's own, under the root `model`. A plain linear weight is [in, out].
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from ..conventions import patterns
from ..conventions.config import Config, heads_of
from ..conventions.fused import FusedOrder, named
from ..model.job import Job
from ..model.model import Heads, Layer, Model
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

    @property
    def _spec(self) -> HuggingFace | None:
        return self.family.plain.file.huggingface if self.family else None

    def plain(self, key: str) -> str:
        family, spec = self.family, self._spec
        if family is None:
            return key
        if not self.is_pytorch:
            pairs = [(own, plain) for plain, own in reversed(family.build.keys.items())]
            pairs += [(family.build.extra_block, "")] * bool(family.build.extra_block)
            key = _shifted(patterns.renamed(key, pairs), -self.first_block)
        # PaddleFormers saves the adapter of a model that sees images under transformers' keys.
        is_of_head = key.partition(".")[0] == HEAD.partition(".")[0]
        if spec and not is_of_head and (self.is_pytorch or spec.aliases):
            pairs = [*spec.aliases.items(), *((b, a) for a, b in reversed(spec.keys.items()))]
            key = patterns.renamed(self.missing_root + key, pairs)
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
            if family and key == HEAD:
                return family.library.head == "vocab_by_hidden"
            return family is not None and patterns.is_among(family.build.untransposed, key)
        if family is None or spec is None or family.plain.match(key) is None:
            return None
        return key == HEAD or patterns.is_among(spec.transposed, key)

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
        return Spelling(family, False, model.heads, shift if isinstance(shift, int) else 0)
    spec = family.plain.file.huggingface if family else None
    if family is None or spec is None:
        return Spelling(None, True)
    root = next(iter(spec.keys.values()), family.file.root).partition(".")[0] + "."
    has_root = spec.aliases or any(key.startswith(root) for key in model.full_keys())
    heads = model.heads or _heads_under_their_keys(model.config or {}, spec)
    return Spelling(family, True, heads, missing_root="" if has_root else root)


def _heads_under_their_keys(config: Config, spec: HuggingFace) -> Heads | None:
    return heads_of(
        {key.key: config.get(key.theirs) for key in spec.config if key.theirs}, None, None
    )


def plain_keys(model: Model, job: Job, spelling: Spelling) -> dict[str, str]:
    """For each full key. Every use of a pipeline's shared layer has the key of the first."""
    family = spelling.family
    if not model.has_pipeline_keys or family is None or not family.file.pipeline:
        return {key: spelling.plain(key) for key in model.full_keys()}
    listed = unpipelined_keys(model, job.blocks.value, family)

    def pairs(layer: Layer) -> list[tuple[str, str]]:
        own = zip(layer.parameters, listed.get(layer.index, ()))
        return [(layer.prefix + p.key, spelling.plain(key)) for p, key in own]

    found = dict(pair for layer in model.layers for pair in pairs(layer))
    return {key: found.get(key, key) for key in model.full_keys()}


def is_tied(model: Model, spelling: Spelling) -> bool:
    """Whether the output layer is the word table."""
    if not spelling.is_pytorch:
        return model.tied_head or any(layer.shared for layer in model.layers)
    return HEAD not in model.full_keys() or bool((model.config or {}).get("tie_word_embeddings"))
