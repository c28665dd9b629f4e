"""This module generates tensor names from a family, as a job that builds the model afresh would.

Paddle's optimizer knows a parameter by its tensor name, such as `linear_3.w_0`. The *prefix*,
`linear`, comes from the sublayer's class. The number comes from a counter that each process keeps
for each prefix. So the names follow from the classes and the order in which a pipeline stage builds
its sublayers. A *family*, the YAML description of the architecture, gives both in its *rules*.

A *key*, such as `model.norm.weight`, names a tensor in the state dict. Its *leaf* is its last
component. mp, pp and ep are the degrees of tensor, pipeline and expert parallelism.
"""

from __future__ import annotations

import dataclasses
import re
from collections import Counter

from msgspec.structs import replace

from ..conventions.names import is_buffer
from ..errors import InputError, list_some
from ..model.job import Job
from ..model.model import Layer, Model, Parameter, get_lora_settings
from .family import LORA_LEAVES, Family, Match
from .pipe_entries import sort_in_pipe_order
from .schema import TensorRule

# paddle.create_parameter gives this prefix, and advances its counter for each tensor. The tensors
# of a sublayer share one number.
_CREATE_PARAMETER = "create_parameter"
# A LoRA layer's base weight is w_0, and its factors come next.
_LORA_ENDINGS = {"lora_A": "w_1", "lora_B": "w_2"}
_BASE_MODEL_PASS = -1


def generate_names_from_family(
    model: Model, job: Job, family: Family, is_sequence_parallel: bool
) -> Model:
    """Returns the model with the tensor names that the job would give it.

    Buffers keep their names. So does a parameter that is tied to another on its own stage, which
    is left for the caller to name.
    """
    # A pipelined model may build its layers in a different order from that of their keys.
    ordered_model = sort_in_pipe_order(model, job)
    names_by_stage = {}
    for stage in range(job.pp.value):
        namer = _StageNamer(ordered_model, job, family, is_sequence_parallel)
        names_by_stage[stage] = namer.name_stage(stage)

    layers = []
    for layer in model.layers:
        name_by_key = names_by_stage.get(layer.stage, {})
        parameters = []
        for parameter in layer.parameters:
            name = name_by_key.get(layer.prefix + parameter.key, parameter.name)
            parameters.append(replace(parameter, name=name))
        layers.append(layer.replace_parameters(parameters))
    return model.replace_layers(layers)


class _StageNamer:
    """A namer stands for the process of one stage, and holds that process's counters."""

    def __init__(self, model: Model, job: Job, family: Family, is_sequence_parallel: bool) -> None:
        self.model = model
        self.job = job
        self.family = family
        self.mp = job.mp.value
        self.is_sequence_parallel = is_sequence_parallel
        self.next_numbers: Counter[str] = Counter()
        self.assigned_numbers: dict[tuple[str, str], int] = {}
        """This maps a prefix and the key of a sublayer or tensor to its assigned number."""

    def name_stage(self, stage: int) -> dict[str, str]:
        """Returns the tensor name for each full key that the stage creates a parameter for."""
        rule_by_key = {}
        uncovered_keys = []
        for layer, parameter in self._list_created_parameters(stage):
            key = layer.prefix + parameter.key
            match = self._match_parameter(layer, parameter)
            if match and match.rule.name:  # A rule's `name` is its prefix, and is empty if unknown.
                rule_by_key[key] = self._apply_ep_name(match)
            else:
                uncovered_keys.append(key)
        if uncovered_keys:
            raise InputError(
                f"the family {self.family.name} cannot name the tensors of "
                f"{list_some(uncovered_keys)}\n"
                "Pass --like with a checkpoint of the target job, or a --family that covers them."
            )
        keys = sorted(rule_by_key, key=self._find_creation_pass)
        return {key: self._generate_name(key, rule_by_key[key]) for key in keys}

    def _list_created_parameters(self, stage: int) -> list[tuple[Layer, Parameter]]:
        """Lists the parameters that a stage creates, in order.

        It creates none for a buffer, nor for a key that is tied to another key of the same stage.
        """
        layers = self.model.list_built_layers(stage)
        stage_keys: set[str] = set()
        for layer in layers:
            stage_keys.update(layer.prefix + parameter.key for parameter in layer.parameters)
        created = []
        for layer in layers:
            parameters = sorted(
                layer.parameters, key=lambda p: self.family.make_sort_key(p.key, self.mp)
            )
            for parameter in parameters:
                if not is_buffer(parameter) and parameter.tied_to not in stage_keys:
                    created.append((layer, parameter))
        return created

    def _match_parameter(self, layer: Layer, parameter: Parameter) -> Match | None:
        match = self.family.match_parameter(layer.prefix + parameter.key, parameter)
        if match is not None:
            return match
        # Outside the transformer blocks, a vector in no sublayer is assumed to be the final norm's.
        is_bare_vector = "." not in parameter.key and len(parameter.shape) == 1
        if is_bare_vector and layer.index not in self.job.pipeline.blocks.value:
            return self.family.match(f"norm.{parameter.key}")
        return None

    def _apply_ep_name(self, match: Match) -> TensorRule:
        """Returns the rule, with the prefix that the library gives under expert parallelism.

        `family.build` says how this library's model differs from the family's description. The
        prefix is stored as `trainer_name`, which overrides `name` in `_choose_prefix`.
        """
        ep_name = self.family.build.ep_names.get(match.pattern)
        if ep_name and self.job.ep.value > 1:
            return dataclasses.replace(match.rule, trainer_name=ep_name)
        return match.rule

    def _find_creation_pass(self, key: str) -> int:
        """Returns a number that sorts keys by the pass over the model that creates their tensors.

        The base model comes first. A LoRA then replaces sublayers, in most libraries with one pass
        for each of its target patterns.
        """
        sublayer, _, leaf = key.rpartition(".")
        if leaf not in LORA_LEAVES:
            return _BASE_MODEL_PASS
        if self.family.library.wraps_in_model_order:  # It adds all LoRA layers in a single pass.
            return 0
        targets = get_lora_settings(self.model).get("target_modules") or []
        if isinstance(targets, str):
            targets = [targets]
        for position, target in enumerate(targets):
            try:
                if re.fullmatch(str(target), sublayer):
                    return position
            except re.error as error:
                raise InputError(f"lora_config.json: target {target}: {error}") from None
        return len(targets)

    def _generate_name(self, key: str, rule: TensorRule) -> str:
        """Returns the name for the next tensor that the stage creates."""
        sublayer, _, leaf = key.rpartition(".")
        if leaf in LORA_LEAVES:
            prefix = self._choose_lora_prefix(rule)
            return f"{prefix}_{self._assign_number(prefix, sublayer)}.{_LORA_ENDINGS[leaf]}"
        prefix = self._choose_prefix(rule)
        if prefix == _CREATE_PARAMETER:
            return f"{prefix}_{self._assign_number(prefix, key)}.w_0"
        number = self._assign_number(prefix, sublayer)
        if "{" in prefix:  # The rule gives a template of the whole name, such as `moe_gate_{n}`.
            return _fill_name_template(prefix, key, number)
        if leaf.endswith("bias"):
            return f"{prefix}_{number}.b_0"
        return f"{prefix}_{number}.w_0"

    def _assign_number(self, prefix: str, owner_key: str) -> int:
        """Returns the number of a sublayer or tensor, assigning the next one on first use."""
        if (prefix, owner_key) not in self.assigned_numbers:
            self.assigned_numbers[prefix, owner_key] = self.next_numbers[prefix]
            self.next_numbers[prefix] += 1
        return self.assigned_numbers[prefix, owner_key]

    def _choose_prefix(self, rule: TensorRule) -> str:
        """Returns the prefix of the class that the job builds this sublayer from."""
        # Libraries with a Trainer have layer classes of their own, such as LlamaLMHead.
        if self.family.library.trainer:
            if rule.trainer_pipe_name and self.job.pp.value > 1:
                return rule.trainer_pipe_name
            if rule.trainer_name:
                return rule.trainer_name
        # Sequence parallelism replaces only the column- and row-parallel linear layers.
        if self.is_sequence_parallel and rule.name == "linear" and self._is_split(rule):
            return f"{rule.split}_sequence_parallel_linear"
        return rule.name

    def _choose_lora_prefix(self, rule: TensorRule) -> str:
        """Returns the prefix of the LoRA class that replaces this sublayer.

        Paddle makes a prefix by putting a class name in snake case, so LoRALinear is lo_ra_linear.
        """
        if not self._is_split(rule):
            return "lo_ra_linear"
        if self.is_sequence_parallel:
            return f"{rule.split}_sequence_parallel_lo_ra_linear"
        return f"{rule.split}_parallel_lo_ra_linear"

    def _is_split(self, rule: TensorRule) -> bool:
        """Returns whether the job builds this sublayer as a column- or row-parallel layer."""
        if self.mp == 1 or rule.split not in ("column", "row"):
            return False
        # The attention's K and V projections stay whole where mp does not divide their heads.
        heads = self.model.heads
        if rule.heads == "kv" and heads is not None:
            return heads.kv % self.mp == 0
        return True


def _fill_name_template(template: str, key: str, number: int) -> str:
    """Fills in the counter's number for {n}, and the first number in the key for {layer}."""
    numbers_in_key = [component for component in key.split(".") if component.isdigit()]
    block_number = numbers_in_key[0] if numbers_in_key else ""
    return template.replace("{n}", str(number)).replace("{layer}", block_number)
