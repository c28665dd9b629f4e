"""Lists the sets of entries that may be a pipeline's blocks, and tests them against its stages.

A pipeline is a list of *entries*. With `seg_method="layer:Decoder"`, Paddle counts the entries
whose class name matches, which we call *blocks*. It gives each stage equally many, and cuts right
after a block. A checkpoint has no class names, so the blocks must be inferred from their keys:

    0.word_embeddings.weight
    1.attention.qkv.weight    1.mlp.up.weight
    2.attention.qkv.weight    2.mlp.up.weight
    3.weight

Here entries 1 and 2 have the same *sublayers*, `attention` and `mlp`, so they are the likely
blocks. An entry without weights has no keys, though it takes an index and may be a block too.

A `Layer` holds the parameters of one entry. `Blocks` is a tuple of entry indexes. `Cuts` lists the
first entry of each of the pp × vp *chunks*, and then the number of entries, as in (0, 2, 4).
A *shared* layer is one that several entries use, such as a tied embedding. The job's fields are
inferred from the checkpoint, and each keeps its result in `.value`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations
from typing import NamedTuple

from ..conventions import cuts
from ..conventions.names import parse_counters
from ..model.job import Blocks, Cuts, Job
from ..model.model import LOSS_INDEX, Layer, Model

_MAX_COMBINED_CLASSES = 6
"""Only this many classes of entry are tried in all combinations, whose number doubles with each."""
_MAX_EMPTY_BLOCKS = 64
"""A model is taken to have no more blocks without weights than this."""


class _Likeness(NamedTuple):
    """A likeness says how much an entry looks like a block. A greater one is more alike."""

    overlap: float
    """`overlap` is the Jaccard index (0 to 1) of the entry's sublayers and the commonest set."""
    has_inner_matrix: bool
    """This is set when the entry has a matrix, and lies at neither end of the pipeline."""


def list_unshared_layers(model: Model) -> list[Layer]:
    """Returns the layers that have keys under their own index: not shared ones, nor the loss."""
    return [layer for layer in model.layers if not layer.shared_name and layer.index != LOSS_INDEX]


def explains_stages(model: Model, job: Job, candidate: Cuts | None) -> bool:
    """Tells whether the candidate cuts would put each entry where the checkpoint has it."""
    if candidate is None:
        return False
    if job.vp.value > 1:
        # With vp > 1 the keys show where each chunk starts. Only the last cut, which is the number
        # of entries, is unknown.
        return candidate[:-1] == job.pipeline.cuts.value[:-1]
    return all(
        cuts.find_entry_stage(candidate, layer.index, job.pp.value) == layer.stage
        for layer in list_unshared_layers(model)
    )


def is_cut_by_blocks(model: Model, job: Job, blocks: Sequence[int]) -> bool:
    """Tells whether a cut by layer, with these blocks, gives the checkpoint's stages."""
    source_cuts = job.pipeline.cuts.value
    entry_count = source_cuts[-1]
    chunk_count = len(source_cuts) - 1
    return explains_stages(model, job, cuts.cut_by_layer(blocks, entry_count, chunk_count))


def drop_repeats(candidates: Iterable[Blocks]) -> list[Blocks]:
    """Returns each candidate once, in the order in which they first appear."""
    return list(dict.fromkeys(candidates))


def list_likely_blocks(model: Model) -> list[Blocks]:
    """Returns the few sets of blocks that ordinary models have, with the likeliest first.

    The first is the entries with the commonest sublayers. The others add entries with different
    sublayers, such as a dense block among MoE blocks.
    """
    likenesses = _measure_likenesses(model)
    layers = list_unshared_layers(model)
    commonest = tuple(index for index, likeness in likenesses.items() if likeness.overlap == 1)
    if not any(_has_sublayers(layer) for layer in layers if layer.index in commonest):
        return [commonest]  # These are bare layers, such as Linears, with no sublayers to compare.

    with_related = _select_related_entries(likenesses, last_block=commonest[-1])
    with_multi_matrix = []
    for layer in layers:
        if layer.index in commonest or _count_inner_matrices(layer, model) > 1:
            with_multi_matrix.append(layer.index)
    return drop_repeats([commonest, with_related, tuple(with_multi_matrix)])


def _select_related_entries(likenesses: dict[int, _Likeness], last_block: int) -> Blocks:
    """Returns the entries that have exactly the commonest sublayers, plus any related entries.

    A related entry has a matrix and is at neither end of the pipeline. It also either has one of
    the commonest sublayers, or comes before the entry `last_block`.
    """
    indexes = []
    for index, likeness in likenesses.items():
        is_related = likeness.overlap > 0 or index < last_block
        if likeness.overlap == 1 or (likeness.has_inner_matrix and is_related):
            indexes.append(index)
    return tuple(indexes)


def list_possible_blocks(model: Model) -> list[Blocks]:
    """Returns every set of entries that a class name could select, with the likeliest first."""
    likely = list_likely_blocks(model)
    candidates = list(likely)
    for blocks in likely:
        if blocks:
            candidates += _pad_with_empty_blocks(blocks, model)
    candidates += _combine_classes(model)
    candidates += _find_largest_group_of_one_shape(model)
    candidates += _add_inner_shared_layers(likely[0], model)
    return drop_repeats(candidates)


def list_most_alike(model: Model, count: int) -> list[Blocks]:
    """Returns the candidate sets of the `count` entries that look most like blocks.

    Ties give several: if entries 1, 2 and 3 tie for two places, one set has 1 and 2, and another
    has 2 and 3. The list is empty if fewer than `count` entries have parameters.
    """
    likenesses = _measure_likenesses(model)
    if count > len(likenesses):
        return []
    threshold = sorted(likenesses.values(), reverse=True)[count - 1]
    certain = [index for index, likeness in likenesses.items() if likeness > threshold]
    tied = [index for index, likeness in likenesses.items() if likeness == threshold]
    open_places = count - len(certain)
    choices = []
    for start in range(len(tied) - open_places + 1):
        picked = certain + tied[start : start + open_places]
        choices.append(tuple(sorted(picked)))
    return choices


def _measure_likenesses(model: Model) -> dict[int, _Likeness]:
    """Returns, by index, how much each entry is like those with the commonest sublayers."""
    layers = list_unshared_layers(model)
    sublayers_by_index = {layer.index: _collect_sublayers(layer) for layer in layers}
    counts = Counter(sublayers_by_index.values())
    # Of two sets that are equally common, the larger is more like a transformer block.
    commonest = max(counts, key=lambda names: (counts[names], len(names)), default=frozenset())
    likenesses = {}
    for layer in layers:
        sublayers = sublayers_by_index[layer.index]
        overlap = len(sublayers & commonest) / len(sublayers | commonest)
        likenesses[layer.index] = _Likeness(overlap, _count_inner_matrices(layer, model) > 0)
    return likenesses


def _collect_sublayers(layer: Layer) -> frozenset[str]:
    """Returns the first component of each of the layer's keys, such as `mlp` or `weight`."""
    return frozenset(parameter.key.partition(".")[0] for parameter in layer.parameters)


def _has_sublayers(layer: Layer) -> bool:
    return any("." in parameter.key for parameter in layer.parameters)


def _count_inner_matrices(layer: Layer, model: Model) -> int:
    """Counts a layer's matrices, or returns 0 at the pipeline's ends (an embedding or a head)."""
    if not 0 < layer.index < model.layers[-1].index:
        return 0
    return len([parameter for parameter in layer.parameters if len(parameter.shape) > 1])


def _pad_with_empty_blocks(blocks: Blocks, model: Model) -> Iterator[Blocks]:
    """Yields the blocks together with entries that have no keys: after, before or between them.

    Some models add such empty blocks so that pp divides the number of blocks.
    """
    indexes_with_keys = {layer.index for layer in model.layers}
    after = range(blocks[-1] + 1, blocks[-1] + _MAX_EMPTY_BLOCKS)
    before = range(blocks[0] - 1, blocks[0] - _MAX_EMPTY_BLOCKS, -1)
    for outwards in (after, before):
        padding: list[int] = []
        for index in outwards:
            if index in indexes_with_keys or not 0 <= index < model.layers[-1].index:
                break
            padding.append(index)
            yield tuple(sorted([*blocks, *padding]))

    # The search for gaps is capped, in case the block indexes are very far apart.
    end = min(blocks[-1], blocks[0] + len(blocks) + _MAX_EMPTY_BLOCKS)
    between = [index for index in range(blocks[0], end) if index not in indexes_with_keys]
    yield tuple(sorted({*blocks, *between}))


def _combine_classes(model: Model) -> Iterator[Blocks]:
    """Yields the entries of each class, then of each two, and so on. A regex can match several."""
    classes = _group_by_class(model)[:_MAX_COMBINED_CLASSES]
    for size in range(1, len(classes) + 1):
        for combination in combinations(classes, size):
            yield tuple(sorted(chain(*combination)))


def _group_by_class(model: Model) -> list[Blocks]:
    """Groups the entries by their class, as far as that shows, with the largest group first.

    A lone entry at either end of the pipeline is no block, and is left out.
    """
    groups = defaultdict(list)
    for layer in list_unshared_layers(model):
        groups[_collect_sublayers(layer), _describe_direct_parameters(layer)].append(layer.index)
    lone_ends = [[model.layers[0].index], [model.layers[-1].index]]
    classes = [tuple(group) for group in groups.values() if group not in lone_ends]
    classes.sort(key=len)
    classes.reverse()
    return classes


def _describe_direct_parameters(layer: Layer) -> frozenset[tuple[int | str, ...]]:
    """Describes each parameter in no sublayer, by its axis count and its tensor name's prefixes.

    A Linear and a LayerNorm both have the keys `weight` and `bias`, so keys cannot tell them apart.
    But their weights, named `linear_0.w_0` and `layer_norm_0.w_0`, give (2, "linear") and
    (1, "layer_norm").
    """
    descriptions: set[tuple[int | str, ...]] = set()
    for parameter in layer.parameters:
        if "." not in parameter.key:
            # `parse_counters` turns `linear_3.w_0` into pairs such as ("linear", 3).
            prefixes = [prefix for prefix, _ in parse_counters(parameter.name)]
            descriptions.add((len(parameter.shape), *prefixes))
    return frozenset(descriptions)


def _find_largest_group_of_one_shape(model: Model) -> list[Blocks]:
    """Returns the largest group of entries with equal keys and shapes, in a list of at most one.

    Another class may have the same sublayers as the blocks, in other sizes.
    """
    groups = defaultdict(list)
    for layer in list_unshared_layers(model):
        shapes = tuple((parameter.key, parameter.shape) for parameter in layer.parameters)
        groups[shapes].append(layer.index)
    smallest_first = sorted(map(tuple, groups.values()), key=len)
    return smallest_first[-1:]


def _add_inner_shared_layers(blocks: Blocks, model: Model) -> Iterator[Blocks]:
    """Yields the blocks together with each shared layer's uses, apart from those at the ends.

    Paddle counts each use of a shared layer too, if its class has a matching name.
    """
    uses_by_name = defaultdict(list)
    for layer in model.layers[1:-1]:
        if layer.shared_name:
            uses_by_name[layer.shared_name].append(layer.index)
    for uses in uses_by_name.values():
        yield tuple(sorted({*blocks, *uses}))
