"""Stacked experts: one tensor holds a matrix of each of a layer's experts, along its first axis.

The gate and up projections are [experts, hidden, 2 × width], and the down projections are
[experts, width, hidden]. A flex checkpoint usually has the first two axes as one.
"""

import re
from collections.abc import Mapping

from ..model.boxes import Shape

_STACKED = re.compile(
    r"((?:.*\.)?)(grouped_gemm_experts\.weight[12](_lora_[AB])?"
    r"|experts\.(gate_up|up_gate|down)_proj(_bias|_lora_[AB])?)"
)
_DOWN = ("grouped_gemm_experts.weight2", "experts.down_proj")


def is_stacked(key: str) -> bool:
    return "experts." in key and bool(_STACKED.fullmatch(key))


def expert_keys(key: str, number: int) -> list[str]:
    """The keys of the weights that lie side by side in one expert's matrix of a stack."""
    stem = f"{key.rsplit('.', 2)[0]}.experts.{number}"
    names = ["down_proj"] if key.endswith(_DOWN) else ["gate_proj", "up_proj"]
    return [f"{stem}.{name}.weight" for name in names]


def unflattened(shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """The three axes of the stacks that are stored with two. The down projection shows `hidden`."""
    found = {key: m for key, s in shapes.items() if len(s) == 2 and (m := _STACKED.fullmatch(key))}
    downs = {m[1]: key for key, m in found.items() if m[2] in _DOWN}
    whole: dict[str, Shape] = {}
    for key, match in found.items():
        down = downs.get(match[1])
        if not down or down == key or key.endswith("bias") or 0 in shapes[key] + shapes[down]:
            continue
        (rows, width), (down_rows, hidden) = shapes[key], shapes[down]
        count = rows // hidden
        if count and (rows, 2 * down_rows) == (count * hidden, count * width):
            whole |= {key: (count, hidden, width), down: (count, down_rows // count, hidden)}
    return whole
