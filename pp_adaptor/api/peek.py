"""peek: what a checkpoint or a file holds."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..conventions.names import is_temporary
from ..conventions.patterns import expert_of
from ..errors import reading
from ..extract import Extraction, extract
from ..families.catalog import family_of, libraries
from ..formats.any_file import contents_of
from ..formats.paddle_file import Named
from ..formats.pickle_objects import Instance, Scalar
from ..layouts.common.layout import Listed
from ..layouts.common.source import Source
from ..model.job import Job
from ..model.model import MASTER, WEIGHT, Model
from ..model.notes import Notes
from ..model.tensor import Tensor
from .options import PeekOptions, hints_of
from .reports import PeekReport, TensorSummary
from .summaries import stage_summaries

_OPTIMIZERS = {
    "moment2": "Adam, AdamW or Lamb",
    "velocity": "Momentum",
    "inf_norm": "Adamax",
    "mean_square": "RMSProp",
    "_avg_squared_grad": "Adadelta",
    "moment": "Adagrad",
}


def run_peek(options: PeekOptions) -> PeekReport:
    with reading():
        notes = Notes()
        source = Source(options.path, hints_of(options), notes)
        if source.lone_file:
            return _peek_file(source.roots[0], options)
        return _peek_checkpoint(extract(options.path, source.hints, notes), options, notes)


def _listing(tensors: Iterable[Listed], options: PeekOptions) -> list[TensorSummary]:
    if not (options.tensors or options.filter or options.md5):
        return []
    text = options.filter or ""
    chosen = (
        (file, key, name, tensor)
        for file, key, name, tensor in tensors
        if any(text in word or fnmatchcase(word, text) for word in (key, name))
    )
    return [
        TensorSummary(file, key, name, t.dtype, list(t.shape), _md5(t) if options.md5 else None)
        for file, key, name, t in chosen
    ]


def _md5(tensor: Tensor) -> str:
    from ..model.comparing import md5

    return md5(tensor)


def _shown(value: Any) -> str:
    if isinstance(value, Instance):
        return value.name
    if isinstance(value, list | tuple) and any(isinstance(item, Instance) for item in value):
        return f"[{', '.join(map(_shown, value[:4]))}]"
    return repr(value.value if isinstance(value, Scalar) else value)[:200]


def _peek_file(path: Path, options: PeekOptions) -> PeekReport:
    contents = list(contents_of(path))
    values = {
        key: _shown(v) for key, v in contents if not isinstance(v, Named) and (key or v != {})
    }
    tensors = [(path.name, key, v.name, v.tensor) for key, v in contents if isinstance(v, Named)]
    return PeekReport(
        path=[str(path)],
        layout="file",
        dtypes=sorted({tensor.dtype for *_, tensor in tensors}),
        bytes=sum(tensor.nbytes for *_, tensor in tensors),
        tensor_count=len(tensors),
        values=values,
        tensors=_listing(tensors, options),
    )


def _unknown_degrees(model: Model, job: Job) -> list[str]:
    """The degrees that are 1 only because the files do not show them."""
    has_spare_ranks = (
        job.parallelism.rank_count is None
        or job.parallelism.rank_count.value > job.pp.value * job.mp.value
    )
    facts = {"pp": job.pp, "vp": job.pp, "mp": job.mp, "sharding": job.sharding, "dp": job.dp}
    unknown = set()
    if has_spare_ranks:
        unknown = {name for name, fact in facts.items() if fact.is_assumed}
        if libraries()[job.library.value].trainer and not model.has_optimizer:
            unknown.add("sharding")  # Only its optimizer files would show it.
    if _may_hide_expert_degree(model, job):
        unknown.add("ep")
    degrees = job.degrees.as_dict()
    return [name for name, degree in degrees.items() if name in unknown and degree == 1]


def _may_hide_expert_degree(model: Model, job: Job) -> bool:
    """Without a file for each rank, only the experts' boxes or their tensor names show ep."""
    experts = [parameter for key, parameter in model.parameters() if expert_of(key)]
    if not experts or job.ep.is_recorded:
        return False
    if job.parallelism.rank_count and job.parallelism.rank_count.value == job.pp.value:
        return False
    is_split_by_mp = any(parameter.axis is not None for parameter in experts)
    has_names = any(not is_temporary(parameter.name) for parameter in experts)
    return not (is_split_by_mp or has_names)


def _peek_checkpoint(found: Extraction, options: PeekOptions, notes: Notes) -> PeekReport:
    model, job, family = found.model, found.job, family_of(found.model, found.job)
    parameters = [parameter for _, parameter in model.parameters()]
    roles = {role for parameter in parameters for role in parameter.state}
    slots = sorted(roles - {WEIGHT, MASTER})
    kinds = (name for slot, name in _OPTIMIZERS.items() if any(s.startswith(slot) for s in slots))
    kind = job.sharding_plan.value.kind
    degrees: dict[str, int | None] = dict(found.layout.get_degrees(job))
    unknown_degrees = [name for name in _unknown_degrees(model, job) if name in degrees]
    degrees.update(dict.fromkeys(unknown_degrees))
    if job.parallelism.rank_count:
        degrees["ranks"] = job.parallelism.rank_count.value
    doubts = [*job.list_doubts(), *filter(None, [model.caveat])]
    if not model.has_pipeline_keys:  # Its entries matter only once it is made a pipeline.
        doubts = [doubt for doubt in doubts if doubt != job.pipeline.entry_count.doubt]
    return PeekReport(
        path=list(map(str, found.storage.roots)),
        layout=job.layout,
        degrees=degrees,
        unknown_degrees=unknown_degrees,
        is_family_assumed=bool(model.family.doubt),
        sharding_kind=kind if job.sharding.value > 1 or kind != "v1" else None,
        family=family.name if family else None,
        library=job.library.value if job.is_library_settled else None,
        step=model.step,
        dtypes=sorted({parameter.main_tensor.dtype for parameter in parameters}),
        optimizer=next(kinds, "unknown" if slots else "SGD") if model.has_optimizer else None,
        slots=slots,
        master_weights=MASTER in roles,
        lr_scheduler=model.lr_scheduler is not None,
        bytes=sum(size for size, _ in found.storage.fingerprints.values()),
        tensor_count=sum(len(parameter.state) for parameter in parameters),
        stages=stage_summaries(model, job),
        assumptions=[str(doubt) for doubt in doubts],
        notices=[*notes.notices, *notes.losses],
        tensors=_listing(found.layout.list_stored_tensors(found.storage), options),
    )
