"""This module joins the ranks' state of an `ignore_merge_optimizer` save into whole tensors.

The files say which rank holds a tensor, and the whole weights give its shape. The model's *family*
says how tensor parallelism (tp) has cut it into *parts*. Each part lies whole on one sharding rank,
unless the state is *flat*: under sharding V2, PaddleFormers' ranks each save a range of the
flattened and padded part. PaddleNLP joins those ranges before it saves.

A *role* is the name of a slot, such as `moment1_0`, or MASTER for the master weight. Where several
ranks hold a *copy* of a tensor, the first is taken, and all go into `source.state_copies`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod

from ...conventions.experts import is_expert_key
from ...conventions.names import is_buffer
from ...conventions.sharding import compute_v2_padded_length
from ...errors import NAME_THE_FAMILY, InputError, Mismatch, list_some
from ...evidence.fused_orders import doubt_fused_orders
from ...families.catalog import load_job_family
from ...families.splits import Split, Splits
from ...model.boxes import Shape
from ...model.facts import Doubt
from ...model.job import Job
from ...model.model import Adapter, Model
from ...model.notes import Notes
from ...model.slots import can_have_shape, is_always_elementwise, is_step_count, make_cut_error
from ...model.tensor import Tensor, concatenate
from ..common.source import Source
from .unmerged_files import TensorsByRank, UnmergedState, check_stateless_weights

_OTHER_SAVE = "The files may be of different saves, or the last ranks' files may be missing."


def join_unmerged_state(
    state: UnmergedState, weights: Mapping[str, Tensor], model: Model, job: Job, source: Source
) -> dict[tuple[str, str], Tensor]:
    """Returns each whole tensor by its weight's key and its role.

    `model` has only the weights. It supplies the family, the head counts and the tied keys.
    """
    trained_keys = {key for key, _ in state.tensors}
    if stray_keys := sorted(trained_keys - weights.keys()):
        raise Mismatch(
            f"{source}: there is optimizer state, but no weight, for {list_some(stray_keys)}\n"
            f"{_OTHER_SAVE}"
        )
    joiner = _Joiner(state, weights, model, job, source)
    whole_tensors = {}
    for (key, role), tensors in state.tensors.items():
        with source.problems.gathering():
            whole_tensors[key, role] = joiner.join_role(key, role, tensors)
    source.problems.raise_any()

    _doubt_stateless_weights(trained_keys, state, model, source)
    # A LoRA's parts are just put side by side, so the family's fused orders do not matter to it.
    if state.degrees["tp"] > 1 and not isinstance(model, Adapter):
        _note_reliance_on_family(model, job, source.state_notes)
    return whole_tensors


def _note_reliance_on_family(model: Model, job: Job, notes: Notes) -> None:
    """Reports it if the family, by which the tp parts have been joined, may be the wrong one."""
    has_doubted_an_order = doubt_fused_orders(model, load_job_family(model, job), notes)
    if not has_doubted_an_order:  # That doubt names the family too, so one message is enough.
        notes.rely_on(model.family)


def _doubt_stateless_weights(
    trained_keys: set[str], state: UnmergedState, model: Model, source: Source
) -> None:
    """Checks that the weights without state are frozen, and that their files are not just missing.

    If that cannot be checked, it is recorded as an assumption.
    """
    tied_keys = set()
    for key, parameter in model.parameters():
        if parameter.tied_to and not trained_keys.isdisjoint((key, parameter.tied_to)):
            tied_keys |= {key, parameter.tied_to}
    stateless_keys = []
    for key, parameter in model.parameters():
        if key not in trained_keys and key not in tied_keys and not is_buffer(parameter):
            stateless_keys.append(key)
    if not stateless_keys:
        return
    could_be_checked = check_stateless_weights(stateless_keys, state, source)
    if not could_be_checked:
        doubt = Doubt(
            f"no rank's optimizer files are missing, though none has {list_some(stateless_keys)}",
            "To have that checked, pass --src_mp, --src_pp and --sharding.",
        )
        source.state_notes.assume(doubt)


class _Joiner:
    """A joiner holds the facts about the whole save, and joins one tensor at a time."""

    def __init__(
        self,
        state: UnmergedState,
        weights: Mapping[str, Tensor],
        model: Model,
        job: Job,
        source: Source,
    ) -> None:
        self._weights = weights
        self._model = model
        self._source = source
        self._tp = state.degrees["tp"]
        self._sharding = state.degrees["shard"]
        self._parameters = dict(model.parameters())
        self._splits = Splits(model, load_job_family(model, job))

        self._is_flat = False
        self._has_dealt_experts = False
        """This is set if the tp ranks hold different experts, and not parts of the same ones."""
        for (key, role), tensors in state.tensors.items():
            if len(weights[key].shape) > 1 and is_always_elementwise(role):
                self._is_flat |= any(len(tensor.shape) == 1 for tensor in tensors.values())
            if is_expert_key(key):
                self._has_dealt_experts |= len({rank.tp for rank in tensors}) < self._tp

    def join_role(self, key: str, role: str, tensors: TensorsByRank) -> Tensor:
        """Returns one whole tensor of a parameter, given what each rank has saved of it."""
        first = tensors[min(tensors)]
        if is_step_count(role, first):
            return first
        # A tied weight is on two pipeline stages, and a dense weight may be on every expert rank.
        # So each (pp rank, moe rank) that holds the tensor gives one whole copy.
        tensors_by_holder: dict[tuple[int, int], TensorsByRank] = defaultdict(dict)
        for rank in sorted(tensors, key=lambda rank: (rank.pp, rank.moe, rank.shard, rank.tp)):
            tensors_by_holder[rank.pp, rank.moe][rank] = tensors[rank]
        copies = [self._join_ranks(key, role, held) for held in tensors_by_holder.values()]
        return self._take_first_copy(key, role, copies)

    def _join_ranks(self, key: str, role: str, tensors: TensorsByRank) -> Tensor:
        """Joins the tensors of one stage's tp and sharding ranks."""
        weight = self._weights[key]
        if self._has_dealt_experts and is_expert_key(key):
            # An expert is not split by tp, but is sharded over all the ranks that hold it. There
            # are at most tp × sharding of those, which bounds its padding.
            pieces_by_tp_rank = [list(tensors.values())]
            sharding = self._tp * self._sharding
            split = None
        else:
            pieces_by_tp_rank = self._group_by_tp_rank(key, role, tensors)
            sharding = self._sharding
            split = self._find_split(key)

        def join_pieces(shape: Shape) -> list[Tensor]:
            """Returns each tp rank's tensor, or an empty list if one cannot have this shape."""
            parts = []
            for pieces in pieces_by_tp_rank:
                part = self._join_sharding_ranks(key, role, pieces, shape, sharding)
                if part is None:
                    return []
                parts.append(part)
            return parts

        if split is not None:
            part_shape = split.split_over_ranks(weight, self._tp)[0].shape
            if parts := join_pieces(part_shape):
                return split.join_rank_parts(
                    parts, lambda copies: self._take_first_copy(key, role, copies)
                )
        # The tp ranks do not hold parts, so each may hold a copy of the whole tensor.
        if copies := join_pieces(weight.shape):
            return self._take_first_copy(key, role, copies)

        # The pieces make up neither the weight's shape nor its part's. Some slots never do, such as
        # adamw_mini's second moment. We cannot join those, so only copies of them are accepted.
        pieces = list(tensors.values())
        if not can_have_shape(role, pieces[0].shape, weight.shape):
            raise self._make_shape_error(key, role, pieces_by_tp_rank[0])
        if split is not None or self._is_flat:
            raise make_cut_error(role, key, pieces[0], change="the ranks' parts would be joined")
        return self._take_first_copy(key, role, pieces)

    def _group_by_tp_rank(self, key: str, role: str, tensors: TensorsByRank) -> list[list[Tensor]]:
        pieces_by_tp_rank: list[list[Tensor]] = [[] for _ in range(self._tp)]
        for rank, tensor in tensors.items():
            pieces_by_tp_rank[rank.tp].append(tensor)
        if not all(pieces_by_tp_rank):
            raise Mismatch(
                f"{self._source}: only some tp ranks have {role} of {key}\n{_OTHER_SAVE}"
            )
        return pieces_by_tp_rank

    def _find_split(self, key: str) -> Split | None:
        """Returns how tp has cut a weight, or None if the weight is whole or no family knows it."""
        if self._tp == 1 or key not in self._parameters:
            return None
        split = self._splits.find_split(key, self._parameters[key])
        if split is None or split.is_whole_at(self._tp):
            return None
        if split.rule.whole_if_indivisible and not self._is_divisible(split):
            return None
        if isinstance(self._model, Adapter):
            # The Trainer has put the parts of a LoRA's weights side by side, even of fused ones.
            return split.as_unfused()
        return split

    def _is_divisible(self, split: Split) -> bool:
        heads = self._model.heads
        if split.rule.heads == "kv" and heads:
            return heads.kv % self._tp == 0
        # Each section of a fused weight, such as its gate and its up, is split by itself.
        lengths = split.list_stretch_lengths(self._weights[split.key])
        return all(length % self._tp == 0 for length in lengths)

    def _join_sharding_ranks(
        self, key: str, role: str, pieces: list[Tensor], shape: Shape, sharding: int
    ) -> Tensor | None:
        """Returns the tensor of this shape that the pieces make up, or None if they do not."""
        size = prod(shape)
        weight_part = Tensor(self._weights[key].dtype, shape)
        padded_size = compute_v2_padded_length(weight_part, sharding)
        total_size = sum(piece.size for piece in pieces)
        may_be_padded_ranges = self._is_flat and size <= total_size <= padded_size

        if pieces[0].shape == shape:
            # The first rank has the whole tensor. The others have either copies of it, or only
            # padding, which happens when a vector is exactly as long as one rank's range.
            if may_be_padded_ranges:
                return pieces[0]
            return self._take_first_copy(key, role, pieces)
        are_vectors_of_one_type = all(
            len(piece.shape) == 1 and piece.dtype == pieces[0].dtype for piece in pieces
        )
        if not (may_be_padded_ranges and are_vectors_of_one_type):
            return None
        return concatenate(pieces, axis=0).resize(axis=0, length=size).reshape(shape)

    def _take_first_copy(self, key: str, role: str, copies: Sequence[Tensor]) -> Tensor:
        first = copies[0]
        if any((copy.dtype, copy.shape) != (first.dtype, first.shape) for copy in copies):
            raise self._make_shape_error(key, role, copies)
        if len(copies) > 1:
            self._source.state_copies.append((f"{role} of {key}", tuple(copies)))
        return first

    def _make_shape_error(self, key: str, role: str, pieces: Sequence[Tensor]) -> InputError:
        parameter = self._parameters.get(key)
        if self._tp > 1 and (parameter is None or not self._splits.find_rule(key, parameter)):
            return InputError(
                f"{self._source}: no family tells how tp split the optimizer state of {key}\n"
                f"{NAME_THE_FAMILY}"
            )
        return Mismatch(
            f"{self._source}: {role} of {key} is {' + '.join(map(str, pieces))}, which does not "
            f"make up the weight's {self._weights[key]} at tp={self._tp}\n{_OTHER_SAVE}"
        )
