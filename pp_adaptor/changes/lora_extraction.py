"""Reads a model that holds a LoRA as a *delta*: all that the LoRA changes in its base model.

A LoRA has two *factors*, A and B, for each weight that it adapts, and those make up the weight's
*update*. A delta goes by *plain keys*, which are the same whatever library saved the model. A
`Spelling` translates between plain keys and one library's keys. A *stack* holds one weight of all a
layer's experts. A `Doubt` is the message of an assumption, printed if a result relies on it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from ..conventions import lora, peft_keys
from ..conventions.config import Config
from ..conventions.lora_settings import ModuleSetting
from ..errors import InputError, list_some
from ..families.base_keys import BaseKeys
from ..families.spelling import Spelling, find_plain_keys
from ..model.dtypes import FLOATS
from ..model.job import Job
from ..model.model import Model, Parameter, get_lora_settings
from ..model.notes import Notes
from ..model.tensor import Tensor
from .adapters import LoraDelta, Update, has_lora, make_frozen_base_doubt
from .lora_stacks import StackFactors, fit_to_base, separate_experts
from .peft_variants import VariantTensors


def extract_delta(
    model: Model,
    job: Job,
    spelling: Spelling,
    alpha_flag: float | None,
    notes: Notes,
    base: BaseKeys | None = None,
) -> LoraDelta:
    """Returns what the model's LoRA changes in its base. No tensor may be split over ranks.

    A training checkpoint may hold the frozen base too, which is left out. `alpha_flag` is the value
    of --lora_alpha. `base` is given when a PEFT adapter is to be merged. The delta then uses the
    base's keys, and may be of a LoRA variant that we support only in a merge, such as DoRA.
    """
    config = _resolve_lora_config(model, alpha_flag, notes, is_peft_merge=base is not None)
    plain_key_map = find_plain_keys(model, job, spelling)
    variants = VariantTensors(config, spelling, base) if base else None
    factor_pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
    full_weights: dict[str, Parameter] = {}
    for key, parameter in model.parameters():
        factor = lora.parse_factor_key(key)
        if factor:  # Its `letter` is A or B, and its `weight` is the adapted weight's key.
            stem = key.removesuffix(factor.letter)
            factor_pairs[stem][factor.letter] = parameter.main_tensor
        elif variants and variants.take_tensor(key, parameter.main_tensor):
            continue
        elif not peft_keys.is_spare_copy(key, plain_key_map):
            _refuse_key_of_lora_variant(key)
            plain_key = variants.find_base_key(key) if variants else plain_key_map[key]
            full_weights[plain_key] = parameter

    updates = _collect_updates(factor_pairs, plain_key_map, config, spelling, base)
    token_rows = {}
    if variants:
        updates = variants.attach_magnitudes(updates)
        token_rows = variants.require_token_rows()

    doubt = None
    has_adapted_weight = any(key in full_weights for key in updates)
    # A Paddle save that has an adapted weight holds the base too. A PEFT adapter may save such a
    # weight on purpose, as it does an adapted embedding, so all of its weights are kept.
    has_base = has_adapted_weight and not spelling.is_pytorch
    if has_base:
        # A weight counts as trained if it has optimizer state. The rest are the frozen base.
        full_weights = {key: weight for key, weight in full_weights.items() if weight.is_trained}
        if not model.has_optimizer:
            doubt = make_frozen_base_doubt(config)
    trained = _make_plain_tensors(full_weights, spelling, updates, config)
    delta = LoraDelta(updates, trained, spelling, config, doubt, token_rows)
    if spelling.is_tied:
        return delta.copy_tied_tensor()
    return delta


def _refuse_key_of_lora_variant(key: str) -> None:
    """Refuses a key that belongs to an unsupported LoRA variant."""
    if any(component.startswith("lora_") for component in key.split(".")):
        raise InputError(f"{key} belongs to an unsupported variant of LoRA")


def _make_plain_tensors(
    weights: Mapping[str, Parameter],
    spelling: Spelling,
    updates: Mapping[str, Update],
    config: Config,
) -> dict[str, Tensor]:
    """Returns each weight's tensor, transposed if its library holds it as [out, in]."""
    tensors = {}
    for key, parameter in weights.items():
        tensor = parameter.main_tensor  # This is the weight, as opposed to its optimizer state.
        is_transposed = spelling.is_transposed(key)
        if is_transposed is None and key in updates:  # No family says, so PEFT's rule decides.
            is_transposed = lora.is_out_by_in(config, updates[key].is_of_table)
        if len(tensor.shape) == 2 and is_transposed:
            tensor = tensor.transpose()
        tensors[key] = tensor
    return tensors


def _resolve_lora_config(
    model: Model, alpha_flag: float | None, notes: Notes, is_peft_merge: bool
) -> Config:
    """Returns the LoRA's settings with lora_alpha filled in. Refuses an unsupported variant."""
    config = get_lora_settings(model)
    variant = lora.find_lora_variant(config, peft_keys.MERGEABLE_VARIANTS if is_peft_merge else ())
    if variant in peft_keys.MERGEABLE_VARIANTS and "peft_type" in config:
        raise InputError(
            f"the adapter's config has {variant}, which Paddle's libraries lack\n"
            "Merge it into its base with --merge_lora instead."
        )
    if variant:
        raise InputError(
            f"the adapter's config has {variant}, an unsupported variant of LoRA\n"
            "Merge it in the library that trained it."
        )
    if not has_lora(model):
        raise InputError(
            f"the adapter has no lora_A or lora_B: it has {list_some(model.full_keys(), most=2)}"
        )

    alpha = config.get("lora_alpha")
    if alpha is not None:
        if alpha_flag is not None and alpha_flag != alpha:
            raise InputError(
                f"--lora_alpha is {alpha_flag:g}, but the adapter's config says {alpha}"
            )
        return config
    if alpha_flag is None:
        raise InputError(
            "nothing says how the adapter is scaled, since it has no config with a lora_alpha\n"
            "Pass --lora_alpha with the job's value. PaddleFormers' commands use twice the rank, "
            "whatever their YAML says. With rslora they use 4, so pass 4 times the square root "
            "of the rank."
        )
    # rsLoRA divides alpha by the rank's square root. Without this setting, we assume plain LoRA.
    if "rslora" not in config:
        notes.add_notice(
            "the adapter is scaled by --lora_alpha over its rank. If the job used rslora, "
            "multiply that flag by the square root of the rank."
        )
    return config | {"lora_alpha": alpha_flag}


def _collect_updates(
    factor_pairs: Mapping[str, dict[str, Tensor]],
    plain_key_map: Mapping[str, str],
    config: Config,
    spelling: Spelling,
    base: BaseKeys | None,
) -> dict[str, Update]:
    """Returns an update for each pair of factors, under the plain key of its weight.

    `factor_pairs` holds a pair as {"A": ..., "B": ...} under its stem, such as `q_proj.lora_`.
    """
    # A config may override the rank and alpha for some modules, so both are looked up by weight.
    ranks = ModuleSetting(config, "r")
    alphas = ModuleSetting(config, "lora_alpha")
    stacks = base.find_stacks(plain_key_map, config) if base else {}
    stack_factors = []
    updates = {}
    for stem, pair in factor_pairs.items():
        if len(pair) < 2:
            (letter,) = pair
            raise InputError(f"the adapter has {stem}{letter}, but not its other half")
        a = pair["A"]
        b = pair["B"]
        saved_factor = lora.parse_factor_key(f"{stem}A")
        plain_factor = lora.parse_factor_key(plain_key_map[f"{stem}A"])
        if saved_factor is None or plain_factor is None or not _can_multiply(a, b):
            raise InputError(f"{stem}A is {a} and {stem}B is {b}, which cannot be multiplied")

        stack = stacks.get(saved_factor.weight)
        pattern_key = peft_keys.spell_pattern_key(
            stack.name if stack else saved_factor.weight, config
        )
        configured_rank = ranks.look_up(pattern_key)
        if stack:
            a, b = separate_experts(stack, a, b, configured_rank)
        rank = a.shape[-1]
        if configured_rank not in (None, rank):
            raise InputError(
                f"{stem}A has the rank {rank}, but the adapter's config says {configured_rank}"
            )
        # `_resolve_lora_config` has ensured a default alpha, so only an override can be None.
        alpha = alphas.look_up(pattern_key) or 0
        scale = alpha / lora.compute_alpha_divisor(rank, config)
        if stack:
            stack_factors.append(StackFactors(stack, a, b, scale))
            continue
        key = base.find_key(plain_factor.weight) if base else plain_factor.weight
        is_parameter = peft_keys.is_target_parameter(saved_factor.weight, config)
        if is_parameter and spelling.is_transposed(key) is False:
            # PEFT treats a target parameter as [out, in]. A family may store a router that way too.
            a, b = b.transpose(), a.transpose()
        updates[key] = Update(a, b, scale, is_of_table=saved_factor.is_of_table)
    if base:
        for key, a, b, scale in fit_to_base(stack_factors, base, config):
            updates[key] = Update(a, b, scale)
    return updates


def _can_multiply(a: Tensor, b: Tensor) -> bool:
    """Returns whether both are matrices of floats, or stacks of those, with the same rank."""
    if len(a.shape) not in (2, 3) or a.size == 0:
        return False
    if a.dtype not in FLOATS or b.dtype not in FLOATS:
        return False
    *expert_axes, _, rank = a.shape
    return b.shape[:-1] == (*expert_axes, rank)
