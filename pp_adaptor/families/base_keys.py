"""Finds the tensors of a base model that the keys of a PEFT adapter stand for.

PEFT names a tensor as the loaded model does. But transformers changes a model as it loads it: it
moves the towers of a multimodal model, and makes one *stack* of each weight of a layer's experts.
The base's files hold the tensors as they were before loading. No family is needed to find them.
Keys are *plain* here: as the model's family spells them, or as saved if it has no family.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ..conventions import peft_keys
from ..conventions.config import Config
from ..conventions.lora import parse_factor_key
from ..errors import InputError, list_some
from ..model.boxes import Shape
from ..model.model import Model

# Each pair is a substring of a loaded model's key, and what some models' files have in its place.
_STORED_WORDS = (
    (".mlp.", ".block_sparse_moe."),
    (".router.weight", ".router.layer.weight"),
    (".router.weight", ".gate.weight"),
    (".experts.gate_up_proj", ".input_linear.weight"),
    (".experts.down_proj", ".output_linear.weight"),
    ("lm_head.", "embed_out."),
)
# Each of these is one way to name the linear layers of an expert that go into each stack.
_USUAL_SUBLAYERS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}
_NUMBERED_SUBLAYERS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_STACK_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
"""A transformers module creates its stacks in this order, and PEFT wraps them in the same order."""
_WRAPPED = ".base_layer"
_MERGE_IN_PEFT = "Check that the source is the adapter's base. If it is, merge the two in PEFT."


class Stack(NamedTuple):
    """This describes how the base stores a target parameter that has a matrix for each expert."""

    name: str
    """`name` is the parameter's name in the loaded model."""
    key: str
    """`key` is the base's key for the stack, or else for the list of its experts."""
    shape: Shape = ()
    """`shape` is the stack's shape if the base holds it as one tensor, and is empty otherwise."""
    sublayers: tuple[str, ...] = ()
    """Otherwise each expert has these linear layers, whose outputs lie end to end in the stack."""

    def list_expert_keys(self, number: int) -> list[str]:
        return [f"{self.key}.{number}.{sublayer}.weight" for sublayer in self.sublayers]


class BaseKeys:
    """This is an index of a base model's keys, in which one adapter's keys are looked up."""

    def __init__(self, base: Model, plain_keys: Mapping[str, str], is_pytorch: bool) -> None:
        self._shapes = {plain_keys[key]: parameter.shape for key, parameter in base.parameters()}
        self._is_pytorch = is_pytorch
        self._keys_by_core: dict[str, list[str]] = defaultdict(list)
        for key in self._shapes:
            self._keys_by_core[_strip_containers(key)].append(key)
        self._adapter_key_by_key: dict[str, str] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._shapes

    def find_key(self, adapter_key: str) -> str:
        """Returns the base's key for a tensor of the adapter, or `adapter_key` if none matches."""
        key = self._look_up(adapter_key) or adapter_key
        rival = self._adapter_key_by_key.setdefault(key, adapter_key)
        if rival != adapter_key:
            raise InputError(
                f"the adapter's {rival} and {adapter_key} both fit {key}\n{_MERGE_IN_PEFT}"
            )
        return key

    def _look_up(self, adapter_key: str) -> str | None:
        spellings = [adapter_key]
        for loaded, stored in _STORED_WORDS:
            spellings += [key.replace(loaded, stored) for key in spellings if loaded in key]
        for key in spellings:
            if key in self._shapes:
                return key
        for key in spellings:
            candidates = self._keys_by_core.get(_strip_containers(key), [])
            if len(candidates) > 1:
                raise InputError(
                    f"the adapter's {adapter_key} fits {list_some(candidates)} alike\n"
                    f"{_MERGE_IN_PEFT}"
                )
            if candidates:
                return candidates[0]
        return None

    def find_stacks(self, plain_keys: Mapping[str, str], config: Config) -> dict[str, Stack]:
        """Returns the stack that each pair of factors adapts, for those pairs that adapt one.

        `plain_keys` maps the adapter's keys to plain keys. The result is keyed by the
        `<module>.weight` that a pair's keys imply, which does not name the stack. PEFT wraps the
        module once for each of its stacks, and each wrapper adds `.base_layer` to the keys inside
        it. So the first stack has the longest key, and the last stack's key has no `.base_layer`.
        """
        plain_by_weight_key = {}
        for key, plain_key in plain_keys.items():
            factor = parse_factor_key(key)
            plain_factor = parse_factor_key(plain_key)
            if factor and plain_factor:
                plain_by_weight_key[factor.weight] = plain_factor.weight
        target_parameters = peft_keys.list_target_parameters(config)
        # The target `mlp.experts.down_proj` gives the name `down_proj`.
        parameter_names = {name.rpartition(".")[2] for name in target_parameters}
        parameter_names.discard("weight")  # That is an ordinary layer's matrix, and no stack.
        needs_stack_or_weight = bool(parameter_names) and self._is_pytorch
        wrappers_by_module = defaultdict(list)
        for key in sorted(plain_by_weight_key, key=len, reverse=True):
            wrappers_by_module[_get_module_name(key)].append(key)

        stack_by_key: dict[str, Stack] = {}
        for module, wrappers in wrappers_by_module.items():
            plain_module = _get_module_name(plain_by_weight_key[wrappers[0]])
            stacks = {}
            for name in parameter_names:
                full_name = f"{module}.{name}"
                if not peft_keys.is_target_parameter(full_name, config):
                    continue
                if stack := self._find_stack(full_name, plain_module, name):
                    stacks[name] = stack
            if stacks:
                stack_by_key.update(zip(wrappers, _order_stacks(module, stacks, len(wrappers))))
            elif needs_stack_or_weight and not self._look_up(f"{plain_module}.weight"):
                raise InputError(
                    f"the source has neither a weight for {module}, nor experts there that fit "
                    f"the adapter's target_parameters\n{_MERGE_IN_PEFT}"
                )
        return stack_by_key

    def _find_stack(self, full_name: str, module: str, name: str) -> Stack | None:
        """Looks for a stack in the base, first as one tensor and then as separate experts."""
        key = self._look_up(f"{module}.{name}")
        if key and len(self._shapes[key]) == 3:
            return Stack(full_name, key, shape=self._shapes[key])
        for sublayers in (_USUAL_SUBLAYERS, _NUMBERED_SUBLAYERS):
            (last_sublayer,) = sublayers["down_proj"]
            ending = f".0.{last_sublayer}.weight"  # This is the down projection of expert 0.
            key = self._look_up(module + ending)
            if key and name in sublayers:
                return Stack(full_name, key.removesuffix(ending), sublayers=sublayers[name])
        # A Paddle base may hold these experts in a stack of its library's own. The updates are
        # still given for single experts, and the merge later puts them into that stack.
        if not self._is_pytorch and module.endswith(".experts") and name in _USUAL_SUBLAYERS:
            return Stack(full_name, module, sublayers=_USUAL_SUBLAYERS[name])
        return None


def _get_module_name(weight_key: str) -> str:
    return weight_key.removesuffix(".weight").replace(_WRAPPED, "")


def _order_stacks(module: str, stacks: Mapping[str, Stack], wrapper_count: int) -> list[Stack]:
    """Returns a module's stacks in the order of their wrappers, from the innermost outwards."""
    if len(stacks) != wrapper_count:
        raise InputError(
            f"the adapter has {wrapper_count} pair(s) of factors for {module}, where its "
            f"target_parameters fit {list_some(sorted(stacks))}\n{_MERGE_IN_PEFT}"
        )
    if len(stacks) == 1:
        return list(stacks.values())
    if not stacks.keys() <= set(_STACK_ORDER):
        raise InputError(
            f"nothing says which factors of {module} are for which of its target_parameters, "
            f"{list_some(sorted(stacks))}\n{_MERGE_IN_PEFT}"
        )
    return [stacks[name] for name in _STACK_ORDER if name in stacks]


def _strip_containers(key: str) -> str:
    """Returns a key without the modules that transformers adds, drops or moves as it loads."""
    words = key.removeprefix("transformer.").split(".")
    words = [word for word in words if word not in ("model", "language_model")]
    # As the first component, `vision_model` is the tower itself, which distinguishes its keys from
    # the language model's. Anywhere else it is only a container.
    inner_words = [word for word in words[1:] if word != "vision_model"]
    return ".".join(words[:1] + inner_words)
