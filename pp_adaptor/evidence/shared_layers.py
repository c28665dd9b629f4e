"""Works out which entries of a pipeline use its shared layers.

A pipeline is a list of *entries*, and a *shared layer* is one that several of them use. Each stage
that uses it saves a *copy*, as `shared_layers.embed.weight`, with no index in the key. So the files
show which stages use the layer, but not where or how often. The exception is a job with virtual
stages (vp > 1), which also saves some uses under keys that do show their index.

A *use* is an entry that runs the shared layer. A *hint* may list the uses: either the user's
`--shared_at embed=0,9`, or the same value as an earlier conversion has recorded it. Otherwise we
assume the uses of a tied embedding table: before all other entries on the first stage, and after
all of them on the last.

A `Fact` is a value with its *basis*, which says how it is known, such as proved or assumed. A
*contradicted* fact is a guess that the files disagree with.
"""

from __future__ import annotations

import shlex
from bisect import bisect_right
from typing import NamedTuple

from msgspec.structs import replace

from ..conventions.keys import MAX_ENTRIES
from ..errors import InputError, list_some
from ..formats.number_lists import format_number_table, format_numbers, parse_table
from ..hints import Hints
from ..model.facts import MODEL_FLAG_HINT, Fact, assumed, contradicted, proved
from ..model.model import Layer


class SharedLayerPlacement(NamedTuple):
    """This is a pipeline in which every use of a shared layer has been given an index."""

    layers: list[Layer]
    """These are all the layers, shared or not, in the order of their indexes."""
    is_hinted: bool
    """This is set when a hint lists some uses."""
    is_guessed: bool
    """This is set when some use was put at an end of the pipeline because it had no hint."""
    unplaceable_copies: list[Layer]
    """These copies had no hint, and fit at neither end of the pipeline."""


def place_shared_layers(
    layers: list[Layer], copies: list[Layer], pp: int, hints: Hints
) -> SharedLayerPlacement:
    """Adds the uses of the copies to the layers whose indexes the keys show."""
    hinted_indexes = parse_table(hints.shared_at, "shared_at")
    unknown_names = hinted_indexes.keys() - {layer.shared_name for layer in [*layers, *copies]}
    if unknown_names:
        raise InputError(
            f"--shared_at names {list_some(unknown_names)}, which is no shared layer here"
        )

    hinted_uses = []
    for name, indexes in hinted_indexes.items():
        hinted_uses += _place_as_hinted(name, indexes, layers, copies)
    unhinted_copies = [copy for copy in copies if copy.shared_name not in hinted_indexes]
    taken_indexes = {layer.index for layer in [*layers, *hinted_uses]}
    guessed_uses, unplaceable_copies = _place_at_ends(unhinted_copies, taken_indexes, pp)

    all_layers = layers + _mark_forward_funcs(hinted_uses + guessed_uses)
    all_layers.sort(key=lambda layer: layer.index)
    return SharedLayerPlacement(
        all_layers,
        is_hinted=bool(hinted_indexes),
        is_guessed=bool(guessed_uses),
        unplaceable_copies=unplaceable_copies,
    )


def build_shared_uses_fact(
    uses: dict[str, tuple[int, ...]], placement: SharedLayerPlacement, hints: Hints
) -> Fact[dict[str, tuple[int, ...]]]:
    """Returns the indexes of each shared layer's uses, with how sure we are of them."""
    if placement.unplaceable_copies:
        copy = placement.unplaceable_copies[0]
        text = f"the files do not show where stage {copy.stage} uses {copy.shared_name}"
        example = shlex.quote(f"{copy.shared_name}=1,5")
        remedy = f"List every entry that uses it, as in --shared_at {example}. {MODEL_FLAG_HINT}"
        return contradicted(uses, text, remedy)

    # A hint's basis is "assumed" if it only records an earlier conversion's guess.
    basis = hints.get_basis("shared_at")
    if placement.is_guessed or (placement.is_hinted and basis == "assumed"):
        places = [f"{name} at entries {format_numbers(indexes)}" for name, indexes in uses.items()]
        text = f"the pipeline uses its shared layer {', and '.join(places)}"
        flag_value = shlex.quote(format_number_table(uses))
        remedy = f"If not, list every use in the form --shared_at {flag_value}. {MODEL_FLAG_HINT}"
        return assumed(uses, text, remedy)
    if placement.is_hinted:
        return Fact(uses, basis=basis)
    return proved(uses)


def _place_at_ends(
    copies: list[Layer], taken_indexes: set[int], pp: int
) -> tuple[list[Layer], list[Layer]]:
    """Returns the copies' uses at the ends of the pipeline, and the copies that fit neither end.

    A copy that fits neither end also gets a use at the back, so that it has an index. With pp = 1
    the only stage is both the first and the last, so a copy may be used at both ends.

        belongs in front   room in front   on the last stage   is used at   is unplaceable
        yes                yes             no                  the front    no
        yes                yes             yes                 both ends    no
        yes                no              either              the back     yes
        no                 either          yes                 the back     no
        no                 either          no                  the back     yes
    """
    # The front is the indexes below `first_taken`, and the back those above all the taken ones. If
    # none is taken, the defaults leave room in front for every copy, and start the back after that.
    first_taken = min(taken_indexes, default=len(copies))
    next_at_back = max(taken_indexes, default=len(copies) - 1) + 1
    next_in_front = 0
    uses = []
    unplaceable_copies = []
    for copy in copies:
        # A use with a `forward_func` (Paddle's SharedLayerDesc option that replaces the layer's
        # forward) is assumed to be an output layer, and never the embedding.
        belongs_in_front = copy.stage == 0 and not copy.has_forward_func
        is_on_last_stage = copy.stage == pp - 1
        fits_in_front = belongs_in_front and next_in_front < first_taken
        if fits_in_front:
            uses.append(replace(copy, index=next_in_front))
            next_in_front += 1
        elif belongs_in_front or not is_on_last_stage:
            unplaceable_copies.append(copy)
        if is_on_last_stage or not fits_in_front:
            uses.append(replace(copy, index=next_at_back))
            next_at_back += 1
    return uses, unplaceable_copies


def _place_as_hinted(
    name: str, indexes: list[int], layers: list[Layer], all_copies: list[Layer]
) -> list[Layer]:
    """Returns one shared layer's uses at these indexes, each with the copy of its own stage."""
    copies = [copy for copy in all_copies if copy.shared_name == name]
    # With vp > 1, the keys show the indexes of some uses, which are therefore among `layers`.
    placed_indexes = {layer.index for layer in layers if layer.shared_name == name}
    uses = []
    stages_with_use: set[int] = set()
    for index in sorted(set(indexes) - placed_indexes):
        candidates = _list_copies_near(name, index, layers, copies)
        copy = _choose_copy(candidates, stages_with_use)
        uses.append(replace(copy, index=index))
        stages_with_use.add(copy.stage)
    if stages_without_use := {copy.stage for copy in copies} - stages_with_use:
        raise InputError(
            f"--shared_at gives no entry for {name} on stage {min(stages_without_use)}"
        )
    return uses


def _choose_copy(candidates: list[Layer], stages_with_use: set[int]) -> Layer:
    """Prefers a copy that has no use yet. An entry at a stage boundary may be on either side."""
    for copy in candidates:
        if copy.stage not in stages_with_use:
            return copy
    return candidates[-1]


def _list_copies_near(
    name: str, index: int, layers: list[Layer], copies: list[Layer]
) -> list[Layer]:
    """Returns the copies on the stages where this index can lie, between its neighbours' stages."""
    ordered_layers = sorted(layers, key=lambda layer: layer.index)
    position = bisect_right([layer.index for layer in ordered_layers], index)
    first_stage = 0
    if position > 0:
        previous_layer = ordered_layers[position - 1]
        if previous_layer.index == index:
            raise InputError(f"--shared_at puts {name} at entry {index}, which has its own keys")
        first_stage = previous_layer.stage
    last_stage = MAX_ENTRIES  # This stands for no upper bound, in case no layer follows.
    if position < len(ordered_layers):
        # With vp > 1, the next layer may be back on an earlier stage.
        last_stage = max(first_stage, ordered_layers[position].stage)

    near_copies = [copy for copy in copies if first_stage <= copy.stage <= last_stage]
    if not near_copies:
        raise InputError(f"--shared_at puts {name} at entry {index}, whose stage lacks it")
    return near_copies


def _mark_forward_funcs(uses: list[Layer]) -> list[Layer]:
    """Sets `has_forward_func` on each later use that has the same keys as the first use.

    The same keys mean the same class. An embedding can serve as an output layer only through a
    function that does something else with its weight.
    """
    first_keys_by_name: dict[str, set[str]] = {}
    marked_uses = []
    for use in sorted(uses, key=lambda use: use.index):
        keys = {parameter.key for parameter in use.parameters}
        repeats_first_use = first_keys_by_name.get(use.shared_name) == keys
        marked_uses.append(replace(use, has_forward_func=use.has_forward_func or repeats_first_use))
        first_keys_by_name.setdefault(use.shared_name, keys)
    return marked_uses
