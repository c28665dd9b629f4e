"""This module recognises stacks: tensors that hold one matrix for each of a layer's experts.

A layer has two stacks. That of the gate and up projections is [experts, hidden, 2 × width], and
that of the down projections is [experts, width, hidden]. Paddle's flex checkpoints usually store
the first two axes as one.
"""

import re
from collections.abc import Mapping

from ..model.boxes import Shape

# This matches the key of a stack, or of its bias or LoRA factors. The first form is PaddleFleet's,
# and the second is that of PaddleFormers and transformers.
_STACK_KEY = re.compile(
    r"(?P<layer>(?:.*\.)?)"
    r"(?P<stack>grouped_gemm_experts\.weight[12](_lora_[AB])?"
    r"|experts\.(gate_up|up_gate|down)_proj(_bias|_lora_[AB])?)"
)
_DOWN_STACKS = ("grouped_gemm_experts.weight2", "experts.down_proj")


def is_stacked(key: str) -> bool:
    """Returns whether a key is that of a stack, or of a stack's bias or LoRA factor."""
    # This test rules out most keys far faster than the expression does.
    if key.endswith(".weight") or "experts." not in key:
        return False
    return bool(_STACK_KEY.fullmatch(key))


def list_unstacked_keys(key: str, number: int) -> list[str]:
    """Returns the keys of the weights that lie side by side in one expert's matrix of a stack."""
    # A stack's own name is the last two components of its key.
    layer_key = key.rsplit(".", 2)[0]
    expert_key = f"{layer_key}.experts.{number}"
    if key.endswith(_DOWN_STACKS):
        return [f"{expert_key}.down_proj.weight"]
    return [f"{expert_key}.gate_proj.weight", f"{expert_key}.up_proj.weight"]


def recover_stack_shapes(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Returns the three axes of each stack that is stored with two, where its shapes show them.

    Neither stack shows the number of experts alone, so a layer's two are taken together.
    """
    down_key_by_layer = {}
    layer_by_gate_key = {}
    for key, shape in shapes.items():
        if len(shape) != 2:
            continue
        match = _STACK_KEY.fullmatch(key)
        if match is None or key.endswith("bias"):
            continue
        if match["stack"] in _DOWN_STACKS:
            down_key_by_layer[match["layer"]] = key
        else:
            layer_by_gate_key[key] = match["layer"]

    stack_shapes: dict[str, Shape] = {}
    for gate_key, layer in layer_by_gate_key.items():
        down_key = down_key_by_layer.get(layer)
        if down_key is None:
            continue
        expert_count = _count_stacked_experts(shapes[gate_key], shapes[down_key])
        if expert_count is None:
            continue
        for key in (gate_key, down_key):
            rows, columns = shapes[key]
            stack_shapes[key] = (expert_count, rows // expert_count, columns)
    return stack_shapes


def _count_stacked_experts(gate_shape: Shape, down_shape: Shape) -> int | None:
    """Returns the number of experts that explains both flattened shapes, if there is one."""
    if 0 in gate_shape or 0 in down_shape:
        return None
    gate_rows, double_width = gate_shape
    down_rows, hidden_size = down_shape
    expert_count, spare_rows = divmod(gate_rows, hidden_size)
    if spare_rows != 0 or 2 * down_rows != expert_count * double_width:
        return None
    return expert_count
