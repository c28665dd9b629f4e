"""A LoRA adapter apart from any library: what it adds to each weight, by plain keys."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..conventions import fused, lora
from ..conventions.config import Config
from ..conventions.lora_settings import ModuleSetting
from ..conventions.stacks import expert_keys, is_stacked
from ..errors import InputError, some
from ..families.spelling import Spelling, plain_keys
from ..model.dtypes import FLOATS
from ..model.facts import Doubt
from ..model.job import Job
from ..model.model import Model, get_lora_settings
from ..model.notes import Notes
from ..model.tensor import Tensor, matrices

NO_MODEL = (
    "the source holds a LoRA, which a Hugging Face model has no place for\n"
    "Pass --dst_layout peft for the adapter alone, or convert its base model with --merge_lora."
)
OWN_ADAPTER = (
    "the source holds an adapter itself\n"
    "Pass the base model as the source, and the adapter as --merge_lora."
)
UNTRANSLATABLE = (
    "no family says how transformers and Paddle each spell this adapter's layers\n"
    "Pass --config with the base model's config.json, or describe the model in a family file."
)


AreEqual = Callable[[Sequence[Tensor]], bool]


class Update(NamedTuple):
    """Adds scale × a @ b. For stacked experts, both have a first axis more."""

    a: Tensor
    b: Tensor
    scale: float
    is_of_table: bool = False

    @property
    def rank(self) -> int:
        return self.a.shape[-1]


@dataclass(frozen=True)
class LoraDelta:
    """A delta is what a LoRA adds to each weight, apart from any library's way of saving it."""

    updates: dict[str, Update]
    trained: dict[str, Tensor]
    """Tensors that were trained in full, and take the place of the model's."""
    spelling: Spelling
    config: Config
    doubt: Doubt | None = None
    """That the base weights which it was saved with, and which it leaves out, were all frozen."""

    @property
    def keys(self) -> set[str]:
        return self.updates.keys() | self.trained.keys()

    def share_tied_tensor(self) -> LoraDelta:
        """Gives the table and the output layer the trained value that only one of them has."""
        table, head = self.spelling.table, self.spelling.head
        trained = dict(self.trained)
        if table and table in trained:
            trained.setdefault(head, trained[table].transpose())
        elif table and head in trained:
            trained[table] = trained[head].transpose()
        return replace(self, trained=trained)

    def taken_apart(self, stays: Callable[[str], bool]) -> LoraDelta:
        """With its fused sublayers and its stacks in their parts, each with a copy of A."""
        updates, trained = dict(self.updates), dict(self.trained)
        for key in sorted(key for key in self.keys if not stays(key)):
            if key in updates and is_stacked(key) and len(updates[key].a.shape) == 3:
                updates |= _of_each_expert(key, updates.pop(key))
            if (fusion := self.spelling.fusion(key)) is None:
                continue
            order, parts, heads = *fusion, self.spelling.heads
            if update := updates.pop(key, None):
                cut = zip(parts, fused.unfuse(update.b, order, heads, key))
                updates |= {part: update._replace(b=b) for part, b in cut}
            if tensor := trained.pop(key, None):
                trained |= zip(parts, fused.unfuse(tensor, order, heads, key))
        return replace(self, updates=updates, trained=trained)


def _of_each_expert(key: str, stacked: Update) -> dict[str, Update]:
    updates: dict[str, Update] = {}
    for number, (a, b) in enumerate(zip(matrices(stacked.a), matrices(stacked.b))):
        keys = expert_keys(key, number)
        updates |= {
            k: Update(a, part, stacked.scale) for k, part in zip(keys, b.split(1, len(keys)))
        }
    return updates


def holds_lora(model: Model) -> bool:
    return any(map(lora.factor_of, model.full_keys()))


def holds_base(model: Model) -> bool:
    """Returns whether the model has the weights that its LoRA adapts, as a flex save does."""
    keys = set(model.full_keys())
    adapted = {factor.weight for factor in map(lora.factor_of, keys) if factor}
    return bool(adapted) and adapted <= keys


def adapter_in(
    model: Model, job: Job, spelling: Spelling, told_alpha: float | None, notes: Notes
) -> LoraDelta:
    """`model` has whole tensors. A training save may hold the frozen weights too."""
    config = _checked_config(model, told_alpha, notes)
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    others, keys = {}, plain_keys(model, job, spelling)
    for key, parameter in model.parameters():
        if factor := lora.factor_of(key):
            factors[key[:-1]][factor.letter] = parameter.main_tensor
        elif any(part.startswith("lora_") for part in key.split(".")):
            raise InputError(f"{key} belongs to a variant of LoRA that is not computed")
        else:
            others[keys[key]] = parameter
    updates = _collect_updates(factors, keys, config)
    has_base = not spelling.is_pytorch and not updates.keys().isdisjoint(others)
    if has_base:
        others = {key: parameter for key, parameter in others.items() if parameter.is_trained}
    trained = {
        key: p.main_tensor.transpose()
        if len(p.shape) == 2 and spelling.is_turned(key)
        else p.main_tensor
        for key, p in others.items()
    }
    doubt = doubt_frozen_base(config) if has_base and not model.has_optimizer else None
    adapter = LoraDelta(updates, trained, spelling, config, doubt)
    return adapter.share_tied_tensor() if spelling.is_tied else adapter


def doubt_frozen_base(config: Config) -> Doubt:
    """Only optimizer state shows which weights of the base a job has trained in full."""
    remedy = "Pass its checkpoint as both the source and --merge_lora, which keeps every weight."
    if told := [key for key in ("trainable_modules", "trainable_bias") if config.get(key)]:
        text = f"the adapter has {told[0]}, but no optimizer state shows which weights were trained"
        return Doubt(text, remedy, is_contradicted=True)
    return Doubt(
        "the job trained only the LoRA, and no weight of its base",
        remedy.replace("Pass", "If not, pass"),
    )


def _checked_config(model: Model, told_alpha: float | None, notes: Notes) -> Config:
    config = get_lora_settings(model)
    if variant := lora.variant_of(config):
        raise InputError(
            f"the adapter's config has {variant}, a variant of LoRA that is not computed\n"
            "Merge it in the library that trained it."
        )
    if not holds_lora(model):
        raise InputError(
            f"the adapter has no lora_A or lora_B: it has {some(model.full_keys(), 2)}"
        )
    alpha = config.get("lora_alpha")
    if alpha is None and told_alpha is None:
        raise InputError(
            "nothing says how the adapter is scaled, since it has no config with a lora_alpha\n"
            "Pass --lora_alpha with the job's value. PaddleFormers' commands use twice the rank, "
            "whatever their YAML says. With rslora they use 4, so pass 4 times the square root "
            "of the rank."
        )
    if told_alpha is not None and alpha not in (None, told_alpha):
        raise InputError(f"--lora_alpha is {told_alpha:g}, but the adapter's config says {alpha}")
    if alpha is None and "rslora" not in config:
        notes.add_notice(
            "the adapter is scaled by --lora_alpha over its rank. If the job used rslora, "
            "multiply that flag by the square root of the rank."
        )
    return config if alpha is not None else config | {"lora_alpha": told_alpha}


def _collect_updates(
    factors: Mapping[str, dict[str, Tensor]], keys: Mapping[str, str], config: Config
) -> dict[str, Update]:
    """`factors` has each pair under the key of either factor without its last letter."""
    ranks = ModuleSetting(config, "r")
    alphas = ModuleSetting(config, "lora_alpha")
    updates = {}
    for stem, pair in factors.items():
        own, plain = _check_pair(stem, pair, keys)
        rank = pair["A"].shape[-1]
        configured_rank = ranks.look_up(own.weight)
        if configured_rank not in (None, rank):
            raise InputError(
                f"{stem}A has the rank {rank}, but the adapter's config says {configured_rank}"
            )
        scale = (alphas.look_up(own.weight) or 0) / lora.divisor(rank, config)
        updates[plain.weight] = Update(pair["A"], pair["B"], scale, own.is_of_table)
    return updates


def _check_pair(
    stem: str, pair: dict[str, Tensor], keys: Mapping[str, str]
) -> tuple[lora.Factor, lora.Factor]:
    """Returns lora_A as the adapter spells it, and as the plain model does."""
    if len(pair) < 2:
        raise InputError(f"the adapter has {stem}{min(pair)}, but not its other half")
    a, b = pair["A"], pair["B"]
    own, plain = lora.factor_of(f"{stem}A"), lora.factor_of(keys[f"{stem}A"])
    are_matrices = len(a.shape) in (2, 3) and a.size and {a.dtype, b.dtype} <= set(FLOATS)
    if not (own and plain and are_matrices) or (*a.shape[:-2], a.shape[-1]) != b.shape[:-1]:
        raise InputError(f"{stem}A is {a} and {stem}B is {b}, which cannot be multiplied")
    return own, plain
