"""Finds the entries, the virtual degree and the cuts in the keys of a PipelineLayer.

A pipeline is a list of *entries*. It is cut into pp × vp *chunks*, which go to the pp stages in
turn. The *cuts* are the first entry of each chunk, and then the number of entries. A Layer holds
one entry's parameters.

A *shared layer* is one that several entries use, as a tied embedding table is. An entry may use it
through a `forward_func`, a function that runs in place of the layer's own. The keys are:

    5.linear.weight               with vp = 1, entry 5
    4.1.linear.weight             with vp > 1, entry 5: the second of the chunk that starts at 4
    shared_layers.embed.weight    a shared layer, on each stage that uses it
    0.0.weight                    with vp > 1, a second key for a plain use of a shared layer
    8.embed.weight                with vp > 1, a second key for a use through a `forward_func`

The shape of a key does not tell vp, since an `nn.Sequential` has numbers in its keys too. But vp
is above 1 if and only if the keys' first numbers interleave over the stages.

A `Fact` is a `.value` with its *basis*: given by the user, recorded, proved or assumed. *Hints* are
the command-line options that describe the source, or values recalled from an earlier conversion.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from ..conventions import cuts
from ..conventions.keys import LOSS_LAYER_KEY, MAX_ENTRIES, SHARED_LAYERS_KEY, make_entry_layer
from ..conventions.patterns import is_number
from ..errors import InputError, list_some
from ..hints import Hints
from ..model.facts import MODEL_FLAG_HINT, Fact, assumed, given_or, proved
from ..model.job import Cuts, Job
from ..model.model import LOSS_INDEX, WEIGHT, Duplicate, Layer, Model, Parameter
from .shared_layers import build_shared_uses_fact, place_shared_layers

_UNKNOWN_INDEX = 0
"""A shared layer's copy has this index until `place_shared_layers` finds the entries using it."""

_Groups = dict[str, list[Parameter]]
"""Parameters are grouped by the first component of their keys, and keep the rest as their key."""


class _KeyGroup(NamedTuple):
    """A group holds the keys that start with one number: an entry or, with vp > 1, a chunk."""

    start: int
    stage: int
    parameters: list[Parameter]


class _StageKeys(NamedTuple):
    """These are one stage's parameters, classified by how their keys start."""

    numbered: list[_KeyGroup]
    shared: _Groups
    loss: list[Parameter]


def decode_pipeline_keys(
    model: Model,
    job: Job,
    stages: Sequence[Sequence[Parameter]],
    hints: Hints,
    duplicates: list[Duplicate],
) -> tuple[Model, Job]:
    """Returns the model with its layers, and the job with its vp, entries and cuts.

    `stages` holds each stage's parameters under their full keys. The second keys of shared layers
    are appended to `duplicates`, so that their tensors can be compared with the first keys'.
    """
    pp = len(stages)
    stage_keys = [
        _classify_stage_keys(parameters, stage) for stage, parameters in enumerate(stages)
    ]
    groups = _order_groups(stage_keys)
    stage_order = [group.stage for group in groups]
    vp = _infer_virtual_degree(stage_order, pp, hints.src_vp)

    if vp.value == 1:
        layers = [make_entry_layer(group.start, group.stage, group.parameters) for group in groups]
        unplaced_copies = _list_shared_copies(stage_keys)
    else:
        layers, unplaced_copies = _split_chunks(groups, stage_keys, duplicates)
    placement = place_shared_layers(layers, unplaced_copies, pp, hints)
    layers = placement.layers
    entry_count = _infer_entry_count(layers, hints)

    if job.pp.value != pp:  # A pp that is already right keeps its basis.
        job = job.replace_parallelism(pp=proved(pp))
    job = job.replace_parallelism(vp=vp)
    job = job.replace_pipeline(
        is_dualpipe=proved(_is_dualpipe_order(stage_order, pp)),
        entry_count=entry_count,
        shared_uses=build_shared_uses_fact(collect_shared_uses(layers), placement, hints),
        cuts=proved(_infer_cuts(layers, groups, pp, vp.value, entry_count.value)),
    )
    # Every stage saves the loss layer, but only the last one runs it.
    if loss_parameters := stage_keys[-1].loss:
        layers = [make_entry_layer(LOSS_INDEX, pp - 1, loss_parameters), *layers]
    return model.replace_layers(layers), job


def collect_shared_uses(layers: Iterable[Layer]) -> dict[str, tuple[int, ...]]:
    """Returns, for each shared layer's name, the indexes of the entries that use it."""
    uses = defaultdict(list)
    for layer in layers:
        if layer.shared_name:
            uses[layer.shared_name].append(layer.index)
    return {name: tuple(indexes) for name, indexes in uses.items()}


def _group_by_first_component(parameters: Iterable[Parameter]) -> _Groups:
    groups: _Groups = defaultdict(list)
    for parameter in parameters:
        first, _, rest = parameter.key.partition(".")
        if is_number(first):
            first = str(int(first))  # This makes `03` and `3` one entry.
        groups[first].append(replace(parameter, key=rest))
    return dict(groups)


def _classify_stage_keys(parameters: Sequence[Parameter], stage: int) -> _StageKeys:
    groups = _group_by_first_component(parameters)
    shared = _group_by_first_component(groups.pop(SHARED_LAYERS_KEY, []))
    loss = groups.pop(LOSS_LAYER_KEY, [])
    numbered = [_KeyGroup(int(number), stage, members) for number, members in groups.items()]
    return _StageKeys(numbered, shared, loss)


def _order_groups(stage_keys: Sequence[_StageKeys]) -> list[_KeyGroup]:
    """Returns all stages' groups in the pipeline's order. Refuses a number that two stages have."""
    groups = [group for keys in stage_keys for group in keys.numbered]
    groups.sort(key=lambda group: group.start)
    for group, next_group in pairwise(groups):
        if group.start == next_group.start:
            raise InputError(
                f"stages {group.stage} and {next_group.stage} both hold entry {group.start}\n"
                "Their folders may come from different checkpoints."
            )
    return groups


def _infer_virtual_degree(stage_order: list[int], pp: int, src_vp: int | None) -> Fact[int]:
    """Returns vp from the stages of the groups in order. With pp = 2, 0 1 0 1 means vp = 2."""
    vp = 1
    if stage_order != sorted(stage_order):
        vp = len(stage_order) // pp
        is_interleaved = stage_order == list(range(pp)) * vp
        if not is_interleaved and not _is_dualpipe_order(stage_order, pp):
            raise InputError(
                "the pipeline's entries lie on the stages in the order "
                f"{list_some(stage_order, most=16)}, which is that of no schedule\n"
                "Rank folders may have been swapped."
            )
    if src_vp not in (None, vp):
        raise InputError(f"--src_vp is {src_vp}, but the keys can only be those of vp={vp}")
    return given_or(src_vp, proved(vp))


def _is_dualpipe_order(stage_order: list[int], pp: int) -> bool:
    """Tells whether the chunks go to the stages forwards and then backwards, as in DualPipeV."""
    forwards = list(range(pp))
    return pp > 1 and stage_order == forwards + forwards[::-1]


def _list_shared_copies(stage_keys: Sequence[_StageKeys]) -> list[Layer]:
    """Returns each stage's copy of each shared layer. No key shows its index."""
    copies = []
    for stage, keys in enumerate(stage_keys):
        for name, parameters in keys.shared.items():
            copies.append(make_entry_layer(_UNKNOWN_INDEX, stage, parameters, shared=name))
    return copies


def _split_chunks(
    chunks: list[_KeyGroup], stage_keys: Sequence[_StageKeys], duplicates: list[Duplicate]
) -> tuple[list[Layer], list[Layer]]:
    """Returns the chunks' layers whose index the keys show, and then those whose index they hide.

    The latter are the uses of shared layers through a `forward_func`.
    """
    layers = []
    unplaced_copies = []
    chunk_ends = [chunk.start for chunk in chunks[1:]] + [MAX_ENTRIES]
    for chunk, chunk_end in zip(chunks, chunk_ends):
        shared = stage_keys[chunk.stage].shared
        for component, parameters in _group_by_first_component(chunk.parameters).items():
            # After the chunk's number comes an offset (`4.1.`) or a shared name (`8.embed.`).
            # An offset must not reach into the next chunk.
            is_offset = is_number(component) and chunk.start + int(component) < chunk_end
            # `parameter.key` is now only what follows the component, such as `weight`.
            has_key_suffixes = all(parameter.key for parameter in parameters)
            if not has_key_suffixes or not (is_offset or component in shared):
                raise InputError(
                    f"the stages interleave as with vp > 1, but {chunk.start}.{component} is no "
                    "entry of a chunk\nRank folders may have been swapped."
                )
            if is_offset:
                shared_name = _find_shared_name(parameters, shared)
                layer = make_entry_layer(
                    chunk.start + int(component), chunk.stage, parameters, shared_name
                )
                layers.append(layer)
            else:
                layer = make_entry_layer(_UNKNOWN_INDEX, chunk.stage, parameters, shared=component)
                unplaced_copies.append(replace(layer, has_forward_func=True))
            duplicates.extend(_pair_with_shared_keys(layer, shared))
    return layers, unplaced_copies


def _find_shared_name(parameters: list[Parameter], shared: _Groups) -> str:
    """Returns the name of the shared layer that an entry's keys repeat, or else an empty one."""
    keys_and_shapes = {(p.key, p.shape) for p in parameters}
    tensor_names = {p.name for p in parameters}
    for shared_name, shared_parameters in shared.items():
        if not keys_and_shapes <= {(p.key, p.shape) for p in shared_parameters}:
            continue
        shared_tensor_names = {p.name for p in shared_parameters}
        # Two keys of one tensor have the same tensor name, such as `embedding_0.w_0`. Where the
        # files lack those names, the keys and shapes have to be enough.
        lacks_names = "" in shared_tensor_names
        if lacks_names or tensor_names & shared_tensor_names:
            return shared_name
    return ""


def _pair_with_shared_keys(layer: Layer, shared: _Groups) -> Iterator[Duplicate]:
    """Pairs each weight of a shared layer's use with its copy under `shared_layers`."""
    shared_weights = {p.key: p.state.get(WEIGHT, ()) for p in shared.get(layer.shared_name, ())}
    for parameter in layer.parameters:
        parts = parameter.state.get(WEIGHT, ())
        for part, shared_part in zip(parts, shared_weights.get(parameter.key, ())):
            yield Duplicate(
                f"{SHARED_LAYERS_KEY}.{layer.shared_name}.{parameter.key}", part, shared_part
            )


def _infer_entry_count(layers: list[Layer], hints: Hints) -> Fact[int]:
    """Returns the pipeline's length. Functions at its end leave no keys, so it may be a guess."""
    visible_count = layers[-1].index + 1 if layers else 0
    hinted_count = hints.num_entries
    if hinted_count:
        # The count is "given" by --num_entries, or else recalled from an earlier conversion.
        basis = hints.get_basis("num_entries")
        if basis == "given" and not visible_count <= hinted_count <= MAX_ENTRIES:
            raise InputError(
                f"--num_entries is {hinted_count}, "
                f"but the pipeline's last entry is {visible_count - 1}"
            )
        # A recalled count is only a guess if it was one before, or if the keys show more entries.
        if basis != "assumed" and hinted_count >= visible_count:
            return Fact(hinted_count, basis=basis)
    count = max(hinted_count or 0, visible_count)
    return assumed(
        count,
        f"the pipeline has {count} entries, and ends with no further ones that have no weights",
        "If it has more, such as plain functions, count them all in --num_entries. "
        f"{MODEL_FLAG_HINT}",
    )


def _infer_cuts(
    layers: list[Layer], groups: list[_KeyGroup], pp: int, vp: int, entry_count: int
) -> Cuts:
    """Returns the first entry of each chunk, and then the number of entries."""
    if vp > 1:
        later_starts = [chunk.start for chunk in groups[1:]]
        return (0, *later_starts, entry_count)
    indexes_and_stages = [(layer.index, layer.stage) for layer in layers]
    observed_cuts = cuts.infer_cuts_from_stages(indexes_and_stages, pp, entry_count)
    if len(observed_cuts) == pp + 1:
        return observed_cuts
    # A shared layer that we could not place has put the stages out of order.
    return cuts.cut_uniformly(entry_count, pp)
