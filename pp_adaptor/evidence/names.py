"""Names every tensor as the target job will. The optimizer finds its state by these names."""

from __future__ import annotations

from collections import Counter

from msgspec.structs import replace

from ..conventions.names import counters, is_semi_automatic, is_temporary
from ..errors import InputError, some
from ..families.catalog import family_of, libraries, load_family
from ..families.entries import in_family_order
from ..families.family import Family
from ..families.tensor_names import named_by_family
from ..model.facts import Doubt
from ..model.job import Job
from ..model.model import Adapter, Model
from ..model.notes import Notes
from .counter import ASK_THE_JOB
from .family import usual_library
from .numbering import Numbering

_IF_NOT = "If not, pass --model, or --like with a checkpoint of the target job."


class TensorNamer:
    """Works out the target's names from the source's, or else from the family."""

    def __init__(self, before: Model, source: Job, notes: Notes) -> None:
        """`before` is the model on the source's stages, with the source's names."""
        self.before, self.source, self.notes = before, source, notes
        self.numbering = Numbering(before, source)
        self.prefixes = {prefix for _, p in before.parameters() for prefix, _ in counters(p.name)}
        self.is_sequence_parallel = any("sequence_parallel" in prefix for prefix in self.prefixes)

    def named(self, model: Model, target: Job) -> Model:
        """`model` is on the target's stages, and still has the source's names."""
        if target.files.has_whole_tensors and is_semi_automatic(model):
            return model  # Every rank of such a job builds the whole model, at any degrees.
        family = family_of(model, target)
        self._assume_classes(family, target)
        has_names = self._has_names(family)
        is_rebuilt = family is not None and _has_other_builder(self.source, target)
        reason = self._why_numbers_cannot_tell(model, target, family) if has_names else None
        is_kept = not self.source.naming.rule.is_assumed and self.source.naming.rule.value == "keep"
        if has_names and (is_kept or not (reason or is_rebuilt)):
            return _checked(self._renumbered(model, target))
        if family is None:
            cause = reason or "the source has no tensor names"
            raise InputError(f"{cause}, and no family gives them\n{ASK_THE_JOB}")
        if has_names and not is_rebuilt:
            family = self._family_that_gives_the_source(family, reason)
        else:
            text = f"tensors are named as in the {family.name} model of {family.library.title}"
            self.notes.assume(Doubt(text, _IF_NOT))
        ordered = in_family_order(model, family, target.mp.value)
        return _checked(named_by_family(ordered, target, family, self.is_sequence_parallel))

    def _assume_classes(self, family: Family | None, target: Job) -> None:
        if target.mp.value == 1:
            return
        if family and family.file.assumed_with_mp:
            self.notes.assume(Doubt(family.file.assumed_with_mp, _IF_NOT))
        if target.naming.rules_out_sequence_parallel and self.is_sequence_parallel:
            raise InputError(
                "the source is sequence parallel, and its tensor names would change without that\n"
                + ASK_THE_JOB
            )
        if self.source.mp.value == 1 and not target.naming.rules_out_sequence_parallel:
            remedy = f"If so, pass --no_sequence_parallel. {_IF_NOT}"
            self.notes.assume(Doubt("the target job runs without sequence parallelism", remedy))

    def _has_names(self, family: Family | None) -> bool:
        parameters = [parameter for _, parameter in self.before.parameters()]
        lacks_one = any(is_temporary(p.name) for p in parameters if p.is_trained)
        # Without degrees or indexes in the files, virtual stages cannot be told from the names.
        shows_stages = self.source.files.is_per_rank or self.before.has_pipeline_keys
        can_be_followed = shows_stages or family is None or self.numbering.starts_alike()
        return not lacks_one and any(p.name for p in parameters) and can_be_followed

    def _family_that_gives_the_source(self, family: Family, reason: str | None) -> Family:
        names = [parameter.name for _, parameter in self.before.parameters()]
        has_trainer = libraries()[self.source.library.value].trainer
        for library in (
            self.source.library.value,
            usual_library(self.before, trainer=not has_trainer),
        ):
            built = load_family(family.origin, library)
            try:
                found = named_by_family(self.before, self.source, built, self.is_sequence_parallel)
            except InputError:
                break
            # A flex save has a name only for what has optimizer state, so none for a frozen base.
            pairs = zip(names, found.parameters())
            if all(name in ("", parameter.name) for name, (_, parameter) in pairs):
                return built
        raise InputError(
            f"{reason}, and the family {family.name} does not give the source's names\n"
            + ASK_THE_JOB
        )

    def _why_numbers_cannot_tell(
        self, model: Model, target: Job, family: Family | None
    ) -> str | None:
        """Whether the target job builds other classes of layer than the source's did."""
        old, new = self.source.degrees, target.degrees
        if (old.mp > 1) != (new.mp > 1) and (reason := self._depends_on_mp(family)):
            return reason
        if (old.ep > 1) != (new.ep > 1) and family and family.library.builds_experts_by_ep:
            return "the classes of the layers with experts depend on ep"
        is_piped_anew = not model.has_pipeline_keys and (old.pp > 1) != (new.pp > 1)
        if is_piped_anew and (reason := self._depends_on_pp(family)):
            return reason
        is_cut_anew = (
            self.source.pipeline.cuts.value != target.pipeline.cuts.value or old.pp != new.pp
        )
        if isinstance(model, Adapter) and is_cut_anew:
            return "a LoRA's names depend on its target_modules"
        return _parted_tie(self.before, model)

    def _depends_on_mp(self, family: Family | None) -> str | None:
        if odd := [p for p in self.prefixes if "sequence_parallel" in p or "lo_ra" in p]:
            return f"the names {some(sorted(odd))} depend on mp"
        is_reordered = family and family.file.order_with_mp
        return "the order of construction depends on mp" if is_reordered else None

    def _depends_on_pp(self, family: Family | None) -> str | None:
        rules = family.file.tensors if family else []
        unpiped = {rule.trainer_name for rule in rules if rule.trainer_pipe_name}
        odd = [prefix for prefix in self.prefixes if prefix.endswith("_pipe") or prefix in unpiped]
        return f"the names {some(sorted(odd))} depend on pp" if odd else None

    def _renumbered(self, model: Model, target: Job) -> Model:
        if [e.stage for e in self.before.layers] == [e.stage for e in model.layers]:
            return model
        renamed = self.numbering.renamed(model, target.pp.value)
        if not self._is_built_by_a_library():
            for doubt in self.numbering.doubts():
                self.notes.assume(doubt)
        return renamed

    def _is_built_by_a_library(self) -> bool:
        """Whether a library's own model is known to be the source's. Those hide no numbers."""
        is_named_by_config = self.before.family.is_recorded and self.before.config
        return bool(is_named_by_config) and self.before.follows_family


def _has_other_builder(source: Job, target: Job) -> bool:
    """Tells whether other code may build the target's model than built the source's."""
    if source.runs_trainer != target.runs_trainer:
        return True
    if target.runs_trainer:
        return source.library.value != target.library.value
    # A target that keeps its source's library has the very same fact, with the same basis.
    return source.library != target.library


def _parted_tie(before: Model, after: Model) -> str | None:
    old, new = (
        {layer.prefix + p.key: layer.stage for layer in model.layers for p in layer.parameters}
        for model in (before, after)
    )
    for key, parameter in after.parameters():
        first = parameter.tied_to
        if first and new[first] != new[key] and (old[first] == old[key] or not parameter.name):
            return f"{key} and {first} were one tensor, but are now on different stages"
    return None


def _checked(model: Model) -> Model:
    for stage in {layer.stage for layer in model.layers}:
        held = [
            p for layer in model.list_built_layers(stage) for p in layer.parameters if not p.tied_to
        ]
        names = Counter(p.name for p in held if not is_temporary(p.name))
        if twice := [name for name, count in names.items() if count > 1]:
            raise InputError(
                f"on stage {stage}, several tensors would be named {some(twice)}\n{ASK_THE_JOB}"
            )
    return model


def unnamed(model: Model) -> Model:
    return model.map_parameters(lambda _, p: p if is_temporary(p.name) else replace(p, name=""))
