"""The stats command, which measures each whole tensor of a checkpoint and says what stands out.

A *role* says what a tensor is to its parameter: the weight, the master weight, or a *slot* of the
optimizer. A *reading* is what a worker measures in one go. A *stack* is one tensor that holds all
of a layer's experts, along its first axis.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from ..conventions.names import is_buffer
from ..conventions.slots import is_second_moment, is_step_counter
from ..conventions.stacks import is_stacked
from ..errors import refusing_unreadable_files
from ..extract import Extraction, extract
from ..layouts.common.source import Source
from ..measuring import anomalies
from ..measuring.copies import LabelledTensor, list_unmeasured_copies
from ..measuring.figures import Figures, combine_figures
from ..measuring.places import Place, find_places
from ..measuring.readings import MeasuringPool, Reading
from ..measuring.reports import Anomaly, LayerStats, StatsReport, TensorStats
from ..measuring.small_arrays import SmallArrays
from ..measuring.surveying import survey_tensors
from ..model.dtypes import HALF
from ..model.model import MASTER, WEIGHT
from ..model.notes import Notes
from ..model.tensor import Tensor
from ..storage.locations import is_within
from .listener import Listener
from .measured_models import make_models_to_measure
from .measuring_options import StatsOptions
from .options import copy_hints
from .whole_tensors import TensorsByRole, WholeModel

_Label = tuple[str, str]
"""A label is a key and a role."""


class _Survey(NamedTuple):
    """A survey is all that the workers have measured of a checkpoint."""

    figures: dict[_Label, Figures]
    figures_of_copies: list[tuple[_Label, Figures]]
    moved_experts_by_stack: dict[str, list[bool]]
    """For each expert of a stack, this says whether any of its slots is not all zero."""


def run_stats(options: StatsOptions, listener: Listener) -> StatsReport:
    notes = Notes()
    pool = MeasuringPool(survey_tensors, list[Figures], options.workers)
    with closing(pool), refusing_unreadable_files():
        source = extract(options.checkpoint, copy_hints(options), notes, wants_duplicates=True)
        (whole,) = make_models_to_measure([source], notes)
        copies = list_unmeasured_copies(source, whole.tensors)
        try:
            survey = _survey_checkpoint(whole, copies, pool, listener)
        finally:
            listener.on_reading_end()

    places = find_places(*whole.checkpoint)
    tensors = [
        _describe_tensor(key, role, tensor, places[key], survey.figures[key, role])
        for key, tensor_by_role in whole.tensors.items()
        for role, tensor in tensor_by_role.items()
    ]
    return StatsReport(
        path=[str(root) for root in source.storage.roots],
        step=source.model.step,
        tensors=tensors,
        layers=_sum_up_layers(tensors, places, survey.figures),
        anomalies=_find_anomalies(source, whole, tensors, survey),
        assumptions=notes.assumptions,
        notices=[*notes.notices, *notes.losses],
    )


def _survey_checkpoint(
    whole: WholeModel,
    copies: Sequence[LabelledTensor],
    pool: MeasuringPool[list[Figures]],
    listener: Listener,
) -> _Survey:
    readings = []
    subjects = []  # This has the key and the roles of each reading.
    for key, tensor_by_role in whole.tensors.items():
        for roles, reading in _list_readings(key, tensor_by_role):
            readings.append(reading)
            subjects.append((key, roles))
    readings += [Reading((copy.tensor,), is_second_moment(copy.role)) for copy in copies]
    results = pool.measure(readings, listener.on_reading)

    # A stack's slot is measured in one part for each expert, and any other tensor in one part. The
    # workers measure each part in portions, which are combined here.
    parts_by_label: dict[_Label, list[Figures]] = defaultdict(list)
    for (key, roles), portions in zip(subjects, results):
        for role, figures_of_portions in zip(roles, zip(*portions)):
            parts_by_label[key, role].append(combine_figures(figures_of_portions))
    survey = _Survey(figures={}, figures_of_copies=[], moved_experts_by_stack={})
    for (key, role), parts in parts_by_label.items():
        survey.figures[key, role] = combine_figures(parts)
        if _is_slot_of_stack(key, role, whole.tensors[key][role]):
            has_moved = survey.moved_experts_by_stack.setdefault(key, [False] * len(parts))
            for number, part in enumerate(parts):
                has_moved[number] |= part.zeros < part.size
    results_of_copies = results[len(subjects) :]
    for copy, portions in zip(copies, results_of_copies):
        figures = combine_figures([figures for (figures,) in portions])
        survey.figures_of_copies.append(((copy.key, copy.role), figures))
    return survey


def _list_readings(key: str, tensors: TensorsByRole) -> Iterator[tuple[tuple[str, ...], Reading]]:
    """Yields the readings of a parameter, each with the roles of its tensors."""
    paired_roles: tuple[str, ...] = ()
    if _is_rounded_from_master(tensors):
        paired_roles = (WEIGHT, MASTER)
        yield paired_roles, Reading((tensors[WEIGHT], tensors[MASTER]))
    for role, tensor in tensors.items():
        if role in paired_roles:
            continue
        parts = [tensor]
        if _is_slot_of_stack(key, role, tensor):
            parts = tensor.split(axis=0, count=tensor.shape[0])
        for part in parts:
            yield (role,), Reading((part,), is_second_moment(role))


def _is_rounded_from_master(tensors: TensorsByRole) -> bool:
    if WEIGHT not in tensors or MASTER not in tensors:
        return False
    weight = tensors[WEIGHT]
    return weight.dtype in (*HALF, "float32") and weight.shape == tensors[MASTER].shape


def _is_slot_of_stack(key: str, role: str, tensor: Tensor) -> bool:
    has_expert_axis = len(tensor.shape) == 3 and tensor.size > 0
    return has_expert_axis and is_stacked(key) and anomalies.holds_gradients(role)


def _describe_tensor(
    key: str, role: str, tensor: Tensor, place: Place, figures: Figures
) -> TensorStats:
    return TensorStats(
        key=key,
        role=role,
        layer=place.layer,
        kind=place.kind,
        dtype=tensor.dtype,
        shape=tensor.shape,
        norm=figures.norm,
        rms=figures.rms,
        max_abs=figures.max_abs,
        nan=figures.nan,
        inf=figures.inf,
        zeros=figures.zeros,
    )


def _sum_up_layers(
    tensors: Sequence[TensorStats], places: Mapping[str, Place], figures: Mapping[_Label, Figures]
) -> list[LayerStats]:
    groups: dict[tuple[str, str], list[Figures]] = defaultdict(list)
    for tensor in tensors:
        # A buffer of integers, such as positions, would drown the figures of the weights.
        if "float" in tensor.dtype and not is_step_counter(tensor.role):
            name = places[tensor.key].layer_name
            groups[name, tensor.role].append(figures[tensor.key, tensor.role])
    layers = []
    for (name, role), group in groups.items():
        total = combine_figures(group)
        layer = LayerStats(
            name=name,
            role=role,
            size=total.size,
            norm=total.norm,
            rms=total.rms,
            max_abs=total.max_abs,
            nan=total.nan,
            inf=total.inf,
            zeros=total.zeros,
        )
        layers.append(layer)
    return layers


def _find_anomalies(
    source: Extraction, whole: WholeModel, tensors: Sequence[TensorStats], survey: _Survey
) -> list[Anomaly]:
    misroundings = [
        anomalies.describe_misrounding(key, figures)
        for (key, _role), figures in survey.figures.items()
        if figures.misrounded
    ]
    with refusing_unreadable_files():
        faults = _describe_faults(source, whole, survey)
    return [
        *faults,
        *anomalies.find_outliers(tensors),
        *misroundings,
        *anomalies.find_untrained_experts(tensors, survey.moved_experts_by_stack),
    ]


def _find_common_folder(source: Source) -> str:
    """Returns the deepest folder that holds all of a checkpoint's files, if there is one."""
    first_root = source.roots[0]
    if source.lone_file:
        return str(first_root.parent)
    for folder in (first_root, *first_root.parents):
        if all(is_within(root, folder) for root in source.roots):
            return str(folder)
    return str(first_root)


def _describe_faults(source: Extraction, whole: WholeModel, survey: _Survey) -> list[Anomaly]:
    """Returns the values that are not finite, and then the negative second moments."""
    folder = _find_common_folder(source.storage)
    buffer_keys = {key for key, p in whole.checkpoint.model.parameters() if is_buffer(p)}
    small_arrays = SmallArrays(source)
    descriptions: list[Anomaly] = []
    for is_copy, results in ((False, survey.figures.items()), (True, survey.figures_of_copies)):
        for (key, role), figures in results:
            is_mask = key in buffer_keys and not figures.nan  # A mask may hold infinity.
            if figures.faults and not is_mask:
                faults = [small_arrays.add_path(fault) for fault in figures.faults]
                descriptions += anomalies.describe_faults(key, role, faults, folder, is_copy)
    return sorted(descriptions, key=lambda anomaly: anomaly.problem != "not_finite")
