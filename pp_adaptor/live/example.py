"""Makes of a model's description the example that the segmenter fills with the source's values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.keys import LOSS, SHARED, entry, is_pipeline_key, stage_keys
from ..errors import InputError, some
from ..evidence import settle
from ..evidence.family import build_of
from ..evidence.pipeline_keys import uses_of_shared_layers
from ..evidence.ties import with_ties
from ..families.catalog import libraries
from ..hints import Hints
from ..model.facts import Fact, assumed, given
from ..model.files import NoFiles
from ..model.job import Blocks, Degrees, Job
from ..model.model import LOSS_INDEX, WEIGHT, FullModel, Layer, Model, Parameter
from ..model.tensor import Tensor
from ..segment.like import Example
from .description import Held, Stage


def example_of(stages: Sequence[Stage], degrees: Degrees, source: Model, old: Job) -> Example:
    """`stages` are all of the job's, or the one that a running rank has."""
    first = stages[0]
    found = (len(first.cuts) - 1) // first.vp if first.entries else 1
    if found != degrees.pp:
        built = f"a pipeline of {found} stages" if first.entries else "no PipelineLayer"
        raise InputError(
            f"the model is {built}, but the target has pp={degrees.pp}\n"
            "Build it with the topology of fleet.get_hybrid_communicate_group()."
        )
    facts = {name: given(n) for name, n in replace(degrees, vp=first.vp).as_dict().items()}
    job = Job(files=NoFiles()).replace_parallelism(**facts)
    model: Model = FullModel(family=source.family, heads=source.heads, config=source.config)
    if first.entries and all(is_pipeline_key(t.key) for s in stages for t in s.tensors):
        model, job = _of_a_pipeline(model, job, stages, len(old.pipeline.blocks.value))
    else:
        held: list[list[Parameter]] = [[] for _ in range(degrees.pp)]
        for stage in stages:
            held[stage.number] = [_parameter(t, t.key, degrees.mp) for t in stage.tensors]
        model, job = settle(model, job, held, Hints(), [])
    model = replace(model, follows_family=_are_fusions_read_by_a_library(stages, model, job))
    own_stage = first.number if len(stages) < degrees.pp else None
    return Example(
        model, job.replace_parallelism(vp=given(first.vp)), is_live=True, only_stage=own_stage
    )


def _are_fusions_read_by_a_library(stages: Sequence[Stage], model: Model, job: Job) -> bool:
    """Whether a known library's code, and not the user's own, takes each fused output apart."""
    family = build_of(model, job)
    if family is None:
        return False
    known_packages = {library.package for library in libraries().values() if library.package}
    for stage in stages:
        for held in stage.tensors:
            match = family.match(held.key)
            if match and match.rule.fused and held.read_by not in known_packages:
                return False
    return True


def _parameter(held: Held, key: str, mp: int) -> Parameter:
    weight = (Tensor(held.dtype, held.shape),) * (mp if held.is_split else 1)
    return Parameter(key, held.name, {WEIGHT: weight}, optimizer_entry=held.optimizer_entry)


def _of_a_pipeline(
    model: Model, job: Job, stages: Sequence[Stage], block_count: int
) -> tuple[Model, Job]:
    first = stages[0]
    layers = {layer.index: layer for stage in stages for layer in _layers(stage, job)}
    # A running rank sees only its own copy of a shared layer, which stands in for the others.
    copies = {layer.shared_name: layer for layer in layers.values() if layer.shared_name}
    for index, use in enumerate(first.entries):
        if use.shared in copies and index not in layers:
            stage_number = cuts.stage_of(first.cuts, index, job.pp.value)
            layers[index] = replace(copies[use.shared], index=index, stage=stage_number)
    model = replace(model, has_pipeline_keys=True).replace_layers(layers[n] for n in sorted(layers))
    job = replace(job, key_style=given("pipeline"))
    job = job.replace_pipeline(
        entry_count=given(len(first.entries)),
        blocks=_blocks(first, block_count),
        shared_uses=given(uses_of_shared_layers(model.layers)),
        cuts=given(first.cuts),
        is_dualpipe=given(first.dualpipe),
    )
    for stage in stages:
        keys = {key for key, _ in stage_keys(model, job, stage.number)}
        if odd := keys ^ {held.key for held in stage.tensors}:
            raise InputError(
                f"the model's keys do not follow from its entries: {some(sorted(odd))}"
            )
    return with_ties(model, []), job


def _layers(stage: Stage, job: Job) -> list[Layer]:
    held: dict[int | str, list[Parameter]] = defaultdict(list)
    for tensor in stage.tensors:
        place, key = _place(tensor.key, stage)
        if place is not None:
            held[place].append(_parameter(tensor, key, job.mp.value))
    layers = [entry(n, stage.number, own) for n, own in held.items() if isinstance(n, int)]
    for index, use in enumerate(stage.entries):
        if use.shared in held and cuts.stage_of(stage.cuts, index, job.pp.value) == stage.number:
            layer = entry(index, stage.number, held[use.shared], use.shared)
            layers.append(replace(layer, has_forward_func=use.by_function))
    return layers


def _place(key: str, stage: Stage) -> tuple[int | str | None, str]:
    """An entry's index or a shared layer's name, and the rest. None for a shared layer's alias."""
    first, _, rest = key.partition(".")
    second, _, inner = rest.partition(".")
    if first == SHARED:
        return second, inner
    if first == LOSS or stage.vp == 1:
        return LOSS_INDEX if first == LOSS else int(first), rest
    is_own = second.isdecimal() and not stage.entries[int(first) + int(second)].shared
    return int(first) + int(second) if is_own else None, inner


def _blocks(stage: Stage, count: int) -> Fact[Blocks]:
    """The entries of the commonest classes, as many as the source has blocks if that can be.

    They serve to pair layers whose keys differ. The cuts do not depend on them.
    """
    kinds = [kind for kind, _ in Counter(e.kind for e in stage.entries if e.kind).most_common()]
    choices = [
        tuple(index for index, e in enumerate(stage.entries) if e.kind in chosen)
        for chosen in [*([kind] for kind in kinds), *(kinds[:n] for n in range(2, len(kinds)))]
    ]
    fitting = (blocks for blocks in choices if len(blocks) == count)
    return assumed(next(fitting, choices[0] if choices else ()))
