"""Copies the example's splits to the model being converted, and reports those not proved.

A *split* says how tensor parallelism (mp) divides one tensor, and outranks the rule of the model's
*family*. The *example* is the target job's own model. A model's *form* is its keys and shapes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from ..conventions.patterns import mask_numbers
from ..errors import list_some
from ..families.family import USUAL_LEAVES, Family
from ..families.splits import Splits
from ..model import steps
from ..model.facts import Doubt
from ..model.job import Job
from ..model.model import Model
from ..model.notes import Notes
from ..model.splitting import TensorSplit
from .example import Example
from .found_splits import FoundSplits, set_splits
from .pairing import pair_with_example

STEPS_THAT_CHANGE_FORM = (
    steps.ApplyRules,
    steps.ChangeLibrary,
    steps.MatchFusions,
    steps.FromTransformers,
    steps.ToTransformers,
    steps.FromPeft,
    steps.ToPeft,
)
"""After one of these steps, a tensor may differ from the one whose split was found."""

_MOST_LISTED_SUBLAYERS = 6
_DESCRIBE_IT = "If not, describe the model in a family file, and pass that as --family."
_RUN_IT = (
    "`pp-adapt family CHECKPOINT --model FILE.py:FUNCTION` finds the splits by running the model. "
    "Pass the file that it prints as `family`."
)


def forget_splits(model: Model) -> Model:
    if not any(parameter.split for _, parameter in model.parameters()):
        return model
    return model.map_parameters(lambda key, parameter: replace(parameter, split=None))


def give_example_proved_splits(example: Example, found: FoundSplits, notes: Notes) -> Example:
    """Returns the example with only its proved splits, for a source of another form.

    Only a family can convert such a source, so the family's rules split the other tensors.
    """
    results = found.by_degree.get(example.job.mp.value, {})
    causes = {found.failure} - {""}
    proved_splits = {}
    for key, parameter in example.model.parameters():
        result = results.get(key)
        if result is None or result.shape != parameter.shape:
            continue
        if result.is_refuted:
            text = f"mp splits the weights as their family says, though {result.cause}"
            notes.assume(Doubt(text, _DESCRIBE_IT))
        elif result.cause:
            causes.add(result.cause)
        else:
            proved_splits[key] = result.split
    for cause in sorted(causes):
        notes.add_notice(f"some splits are taken from the family, since {cause}")
    return example._replace(model=set_splits(example.model, proved_splits))


def take_splits_from_example(model: Model, job: Job, example: Example) -> Model:
    """Gives each whole tensor the split of its match in the example, if the whole shapes agree."""
    if not any(parameter.split for _, parameter in example.model.parameters()):
        return model
    split_by_key: dict[str, TensorSplit] = {}
    for pair in pair_with_example(model, job, example).pairs:
        example_parameter = pair.example.first_use.parameter
        split = example_parameter.split
        if split is None:
            continue
        whole_shape = split.compute_whole_shape(example_parameter.shape, example.job.mp.value)
        if whole_shape == pair.source.first_use.parameter.shape:
            split_by_key |= {use.key: split for use in pair.source.uses}
    return set_splits(model, split_by_key)


def note_unproved_splits(model: Model, notes: Notes, is_resuming: bool = False) -> None:
    """Reports the unproved splits: as assumptions, or as notices if a trusted family gives them."""
    keys_by_reason: dict[str, list[str]] = defaultdict(list)
    first_split_by_reason: dict[str, TensorSplit] = {}
    for key, parameter in model.parameters():
        split = parameter.split
        if split and not split.is_proved and split.reason:
            # Numbers are masked, so that a reason that recurs in every block gives one message.
            reason = " ".join(map(mask_numbers, split.reason.split(" ")))
            keys_by_reason[reason].append(key)
            first_split_by_reason.setdefault(reason, split)
    for reason, keys in keys_by_reason.items():
        split = first_split_by_reason[reason]
        text = f"mp splits the weights of {_list_sublayers(keys)} {split.reason}"
        if split.basis == "assumed":
            notes.assume(Doubt(text, _RUN_IT if is_resuming else _DESCRIBE_IT))
        else:
            notes.add_notice(text)


def note_overruled_family(
    model: Model, family: Family | None, degree: int, has_changed_form: bool, notes: Notes
) -> None:
    """Tells the user where the model splits a tensor in another way than its family says."""
    if family is None or degree == 1:
        return
    splits = Splits(model, family)
    overruled_keys = []
    for key, parameter in model.parameters():
        if parameter.split is None or family.match_parameter(key, parameter) is None:
            continue
        family_split = splits.describe_family_split(key, parameter)
        if family_split is None or family_split.moves_values_like(parameter.split, degree):
            continue
        rule = splits.find_family_rule(key, parameter)
        if not (rule and rule.whole_if_indivisible and parameter.split.is_whole_at(degree)):
            overruled_keys.append(mask_numbers(key))
    if not overruled_keys:
        return
    finding = (
        f"the job's model splits {_list_sublayers(overruled_keys)} in another way than "
        f"the family {family.name} says"
    )
    if has_changed_form:  # The family's rules have rearranged the whole tensors, perhaps wrongly.
        text = f"the family's whole tensors are those of the job's model at mp=1, though {finding}"
        notes.assume(Doubt(text, _DESCRIBE_IT))
    else:
        notes.add_notice(f"warning: {finding}, and the model is followed")


def _list_sublayers(keys: Iterable[str]) -> str:
    """Lists the keys, with a sublayer's path standing for its weight and its bias."""
    names = []
    for key in keys:
        sublayer, _, leaf = key.rpartition(".")
        names.append(sublayer if sublayer and leaf in USUAL_LEAVES else key)
    return list_some(dict.fromkeys(names), _MOST_LISTED_SUBLAYERS)
