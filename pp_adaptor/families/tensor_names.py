"""Generates tensor names from a family, as a job that builds the model afresh would."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from ..conventions.names import is_buffer
from ..errors import InputError, some
from ..model.checkpoint import Checkpoint, Layer, Parameter
from .family import LORA_LEAVES, Family, Match
from .schema import TensorRule


@dataclass(frozen=True)
class Builder:
    """The code that builds the model."""

    trainer: bool = False
    """PaddleNLP's or PaddleFormers' classes, which name some layers after themselves."""
    sequence_parallel: bool = False


def named_by_family(checkpoint: Checkpoint, family: Family, builder: Builder) -> Checkpoint:
    """Tied parameters on their first key's stage are left for the caller to name."""
    names: dict[tuple[int, str], str] = {}
    for stage in range(checkpoint.degrees.pp):
        for key, name in _Process(checkpoint, family, builder).names(stage).items():
            names[stage, key] = name
    return checkpoint.with_layers(
        layer.holding(
            replace(p, name=names.get((layer.stage, layer.prefix + p.key), p.name))
            for p in layer.parameters
        )
        for layer in checkpoint.layers
    )


def builder_of(checkpoint: Checkpoint, family: Family) -> Builder | None:
    """The builder that gives this checkpoint its own names, if one does."""
    names = [parameter.name for _, parameter in checkpoint.parameters()]
    sequence_parallel = any("sequence_parallel" in name for name in names)
    likeliest = checkpoint.config is not None
    for builder in (
        Builder(likeliest, sequence_parallel),
        Builder(not likeliest, sequence_parallel),
    ):
        try:
            predicted = named_by_family(checkpoint, family, builder)
        except InputError:
            return None
        if [parameter.name for _, parameter in predicted.parameters()] == names:
            return builder
    return None


class _Process:
    def __init__(self, checkpoint: Checkpoint, family: Family, builder: Builder) -> None:
        self.checkpoint, self.family, self.builder = checkpoint, family, builder
        self.mp = checkpoint.degrees.mp
        self.counts: Counter[str] = Counter()
        self.numbers: dict[tuple[str, str], int] = {}

    def names(self, stage: int) -> dict[str, str]:
        layers = self.checkpoint.built_on(stage)
        here = {layer.prefix + p.key for layer in layers for p in layer.parameters}
        found = [
            (layer.prefix + p.key, self._match(layer, p))
            for layer in layers
            for p in sorted(layer.parameters, key=lambda p: self.family.position(p.key, self.mp))
            if not is_buffer(p) and p.tied_to not in here
        ]
        if unknown := [key for key, match in found if match is None]:
            raise InputError(
                f"the family {self.family.name} cannot name the tensors of {some(unknown)}\n"
                "Pass --like with a checkpoint of the target job, or a --family that covers them."
            )
        rules = [(key, match.rule) for key, match in found if match]
        # A LoRA replaces layers once the model stands, one target pattern after another.
        rules.sort(key=lambda pair: self._lora_round(pair[0]))
        return {key: self._name(key, rule) for key, rule in rules}

    def _match(self, layer: Layer, parameter: Parameter) -> Match | None:
        found = self.family.match_parameter(layer.prefix + parameter.key, parameter)
        if found is None and "." not in parameter.key and len(parameter.shape) == 1:
            is_block = layer.index in self.checkpoint.blocks
            return None if is_block else self.family.match(f"norm.{parameter.key}")
        return found

    def _lora_round(self, key: str) -> int:
        sublayer, _, leaf = key.rpartition(".")
        if leaf not in LORA_LEAVES:
            return -1
        targets = (self.checkpoint.lora or {}).get("target_modules") or []
        for number, target in enumerate([targets] if isinstance(targets, str) else targets):
            try:
                if re.fullmatch(str(target), sublayer):
                    return number
            except re.error as error:
                raise InputError(f"lora_config.json: target {target}: {error}") from None
        return len(targets)

    def _name(self, key: str, rule: TensorRule) -> str:
        sublayer, _, leaf = key.rpartition(".")
        prefix = self._prefix(rule, leaf in LORA_LEAVES)
        # paddle.create_parameter takes a number for each tensor. A layer takes one for all.
        taker = prefix, key if prefix == "create_parameter" else sublayer
        if taker not in self.numbers:
            self.numbers[taker] = self.counts[prefix]
            self.counts[prefix] += 1
        number = self.numbers[taker]
        if "{" in prefix:
            block = next((part for part in key.split(".") if part.isdigit()), "")
            return prefix.replace("{n}", str(number)).replace("{layer}", block)
        if leaf in LORA_LEAVES:
            return f"{prefix}_{number}.w_{LORA_LEAVES.index(leaf) + 1}"
        is_bias = leaf.endswith("bias") and prefix != "create_parameter"
        return f"{prefix}_{number}.{'b' if is_bias else 'w'}_0"

    def _prefix(self, rule: TensorRule, is_lora: bool) -> str:
        heads = self.checkpoint.heads
        is_whole = rule.heads == "kv" and heads is not None and heads.kv % self.mp != 0
        is_split = self.mp > 1 and rule.split in ("column", "row") and not is_whole
        is_sequence = is_split and self.builder.sequence_parallel
        parallel = f"{rule.split}_{'sequence_' if is_sequence else ''}parallel_"
        if is_lora:
            return f"{parallel if is_split else ''}lo_ra_linear"
        if self.builder.trainer:
            piped = rule.trainer_pipe_name if self.checkpoint.degrees.pp > 1 else ""
            if piped or rule.trainer_name:
                return piped or rule.trainer_name
        return f"{parallel}linear" if is_sequence and rule.name == "linear" else rule.name
