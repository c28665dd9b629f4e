"""Names every tensor as the target job will. The optimizer finds its state by these names."""

from __future__ import annotations

from collections import Counter

from msgspec.structs import replace

from ..conventions.names import counters, is_temporary
from ..errors import InputError, some
from ..families.catalog import family_of
from ..families.family import Family
from ..families.tensor_names import Builder, builder_of, named_by_family
from ..formats.number_lists import spell_table
from ..layouts import LAYOUTS
from ..model.checkpoint import Checkpoint
from ..model.notes import Guess, Notes
from ..rules import model_keys
from ..rules.numbering import Numbering

_ADVICE = "Pass --like with a checkpoint of the target job."


def named(
    before: Checkpoint, target: Checkpoint, numbering: Numbering, restyled: bool, notes: Notes
) -> Checkpoint:
    """`before` is the same model on the source's stages and ranks, and has its names.

    `restyled` says that its keys were those of another class of model.
    """
    family = family_of(target)
    if family and family.file.assumed_with_mp and target.degrees.mp > 1:
        notes.assume(Guess(family.file.assumed_with_mp, "no flag"))
    if before.degrees.mp == 1 < target.degrees.mp:
        notes.assume(Guess("the target job is not sequence parallel", "--like"))
    has_names = _has_names(before) and not (family and _hides_its_stages(before, numbering))
    is_other_class = _is_other_class(before, target, family, restyled)
    reason = _why_numbers_cannot_tell(before, target, family) if has_names else None
    if has_names and (before.naming == "keep" or not (reason or (family and is_other_class))):
        return _checked(_renumbered(before, target, numbering, notes))
    if family is None:
        cause = reason or "the source has no tensor names"
        raise InputError(f"{cause}, and no family gives them\n{_ADVICE}")
    if not has_names or is_other_class:
        builder = _assumed_builder(before, target, family, notes)
    elif found := builder_of(before, family):
        builder = found
    else:
        raise InputError(
            f"{reason}, and the family {family.name} does not give the source's names\n{_ADVICE}"
        )
    if builder.sequence_parallel and target.degrees.mp > 1:
        notes.assume(Guess("the target job is sequence parallel, as the source's was", "--like"))
    target = target.with_layers(
        model_keys.in_family_order(layer, family, target.degrees.mp) for layer in target.layers
    )
    return _checked(named_by_family(target, family, builder))


def _has_names(checkpoint: Checkpoint) -> bool:
    parameters = [parameter for _, parameter in checkpoint.parameters()]
    lacks_one = any(is_temporary(p.name) for p in parameters if p.is_trained)
    return not lacks_one and any(p.name for p in parameters)


def _hides_its_stages(checkpoint: Checkpoint, numbering: Numbering) -> bool:
    """Without degrees or indexes in the files, virtual stages cannot be told from the names."""
    is_told = LAYOUTS[checkpoint.layout].records_degrees or checkpoint.indexed
    return not is_told and not numbering.starts_alike()


def _is_other_class(
    before: Checkpoint, target: Checkpoint, family: Family | None, restyled: bool
) -> bool:
    """Whether one job builds a library's model, and the other does not."""
    was_for_trainer = LAYOUTS[before.layout].is_for_trainer
    if LAYOUTS[target.layout].is_for_trainer:
        return not was_for_trainer
    if not (restyled and target.indexed):
        return False
    rules = family.file.tensors if family else []
    theirs = {name for rule in rules for name in (rule.trainer_name, rule.trainer_pipe_name)}
    return was_for_trainer or before.config is not None or bool(theirs & _prefixes(before))


def _prefixes(checkpoint: Checkpoint) -> set[str]:
    return {prefix for _, p in checkpoint.parameters() for prefix, _ in counters(p.name)}


def _assumed_builder(
    before: Checkpoint, target: Checkpoint, family: Family, notes: Notes
) -> Builder:
    has_library_keys = target.config is not None and not target.indexed
    builder = Builder(
        trainer=LAYOUTS[target.layout].is_for_trainer or has_library_keys,
        sequence_parallel=any("sequence_parallel" in p.name for _, p in before.parameters()),
    )
    whose = "PaddleNLP's" if builder.trainer else "the plain"
    notes.assume(Guess(f"tensors are named as in {whose} {family.name} model", "--like"))
    return builder


def _why_numbers_cannot_tell(
    before: Checkpoint, target: Checkpoint, family: Family | None
) -> str | None:
    """Whether the target job builds other classes of layer than the source's did."""
    old, new = before.degrees, target.degrees
    prefixes = _prefixes(before)
    if (old.mp > 1) != (new.mp > 1):
        if odd := [p for p in prefixes if "sequence_parallel" in p or "lo_ra" in p]:
            return f"the names {some(sorted(odd))} depend on mp"
        if family and family.file.order_with_mp:
            return "the order of construction depends on mp"
    if not target.indexed and (old.pp > 1) != (new.pp > 1):
        rules = family.file.tensors if family else []
        unpiped = {rule.trainer_name for rule in rules if rule.trainer_pipe_name}
        if odd := [p for p in prefixes if p.endswith("_pipe") or p in unpiped]:
            return f"the names {some(sorted(odd))} depend on pp"
    if target.lora is not None and (before.cuts != target.cuts or old.pp != new.pp):
        return "a LoRA's names depend on its target_modules"
    return _parted_tie(before, target)


def _parted_tie(before: Checkpoint, target: Checkpoint) -> str | None:
    old, new = (
        {layer.prefix + p.key: layer.stage for layer in c.layers for p in layer.parameters}
        for c in (before, target)
    )
    for key, parameter in target.parameters():
        first = parameter.tied_to
        if first and new[first] != new[key] and (old[first] == old[key] or not parameter.name):
            return f"{key} and {first} were one tensor, but are now on different stages"
    return None


def _renumbered(
    before: Checkpoint, target: Checkpoint, numbering: Numbering, notes: Notes
) -> Checkpoint:
    if [layer.stage for layer in before.layers] == [layer.stage for layer in target.layers]:
        return target
    restarts = numbering.naming == "renumber"
    if before.naming is None:
        how = "restart on each stage" if restarts else "stay: every rank builds every layer"
        notes.assume(Guess(f"tensor names {how}", "--names"))
    if restarts and not numbering.told_steps:
        text = "no block ends in a sublayer that takes a name number unseen"
        if steps := {prefix: [step] for prefix, step in numbering.hidden_steps().items()}:
            text = f"a block takes {spell_table(steps)} name numbers"
        notes.assume(Guess(text, "--name_steps"))
    return numbering.renamed(target)


def _checked(checkpoint: Checkpoint) -> Checkpoint:
    for stage in range(checkpoint.degrees.pp):
        held = [
            p for layer in checkpoint.built_on(stage) for p in layer.parameters if not p.tied_to
        ]
        names = Counter(p.name for p in held if not is_temporary(p.name))
        if twice := [name for name, count in names.items() if count > 1]:
            raise InputError(
                f"on stage {stage}, several tensors would be named {some(twice)}\n{_ADVICE}"
            )
    return checkpoint


def unnamed(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.map(lambda _, p: p if is_temporary(p.name) else replace(p, name=""))
