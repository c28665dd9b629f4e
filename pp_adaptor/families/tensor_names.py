"""Generates tensor names from a family, as a job that builds the model afresh would."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter

from msgspec.structs import replace

from ..conventions.names import is_buffer
from ..errors import InputError, some
from ..model.job import Job
from ..model.model import Layer, Model, Parameter, get_lora_settings
from .family import LORA_LEAVES, Family, Match
from .pipe_entries import in_pipe_order
from .schema import TensorRule


def named_by_family(model: Model, job: Job, family: Family, is_sequence_parallel: bool) -> Model:
    """Tied parameters on their first key's stage are left for the caller to name."""
    names: dict[tuple[int, str], str] = {}
    ordered = in_pipe_order(model, job)
    for stage in range(job.pp.value):
        for key, name in _Process(ordered, job, family, is_sequence_parallel).names(stage).items():
            names[stage, key] = name
    return model.replace_layers(
        layer.replace_parameters(
            replace(p, name=names.get((layer.stage, layer.prefix + p.key), p.name))
            for p in layer.parameters
        )
        for layer in model.layers
    )


class _Process:
    """The process of one stage, with its counters."""

    def __init__(self, model: Model, job: Job, family: Family, is_sequence_parallel: bool) -> None:
        self.model, self.job, self.family = model, job, family
        self.mp, self.is_sequence_parallel = job.mp.value, is_sequence_parallel
        self.counts: Counter[str] = Counter()
        self.numbers: dict[tuple[str, str], int] = {}

    def names(self, stage: int) -> dict[str, str]:
        layers = self.model.list_built_layers(stage)
        here = {layer.prefix + p.key for layer in layers for p in layer.parameters}
        found = [
            (layer.prefix + p.key, self._match(layer, p))
            for layer in layers
            for p in sorted(layer.parameters, key=lambda p: self.family.position(p.key, self.mp))
            if not is_buffer(p) and p.tied_to not in here
        ]
        if unknown := [key for key, match in found if not (match and match.rule.name)]:
            raise InputError(
                f"the family {self.family.name} cannot name the tensors of {some(unknown)}\n"
                "Pass --like with a checkpoint of the target job, or a --family that covers them."
            )
        rules = [(key, self._rule(match)) for key, match in found if match]
        # A LoRA replaces layers once the model stands, one target pattern after another.
        rules.sort(key=lambda pair: self._lora_round(pair[0]))
        return {key: self._name(key, rule) for key, rule in rules}

    def _match(self, layer: Layer, parameter: Parameter) -> Match | None:
        found = self.family.match_parameter(layer.prefix + parameter.key, parameter)
        if found is None and "." not in parameter.key and len(parameter.shape) == 1:
            is_block = layer.index in self.job.pipeline.blocks.value
            return None if is_block else self.family.match(f"norm.{parameter.key}")
        return found

    def _rule(self, match: Match) -> TensorRule:
        name = self.family.build.ep_names.get(match.pattern) if self.job.ep.value > 1 else None
        return dataclasses.replace(match.rule, trainer_name=name) if name else match.rule

    def _lora_round(self, key: str) -> int:
        sublayer, _, leaf = key.rpartition(".")
        if leaf not in LORA_LEAVES:
            return -1
        if self.family.library.wraps_in_model_order:
            return 0
        targets = get_lora_settings(self.model).get("target_modules") or []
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
        heads = self.model.heads
        is_whole = rule.heads == "kv" and heads is not None and heads.kv % self.mp != 0
        is_split = self.mp > 1 and rule.split in ("column", "row") and not is_whole
        is_sequence = is_split and self.is_sequence_parallel
        parallel = f"{rule.split}_{'sequence_' if is_sequence else ''}parallel_"
        if is_lora:
            return f"{parallel if is_split else ''}lo_ra_linear"
        if self.family.library.trainer:
            piped = rule.trainer_pipe_name if self.job.pp.value > 1 else ""
            if piped or rule.trainer_name:
                return piped or rule.trainer_name
        return f"{parallel}linear" if is_sequence and rule.name == "linear" else rule.name
