"""peek: what a checkpoint or a file holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..errors import reading
from ..extract import Extraction, extract
from ..families.catalog import family_of
from ..formats.paddle_file import Named, leaves, read_saved
from ..formats.pickle_objects import Instance, Scalar
from ..formats.safetensors import is_safetensors, read_safetensors
from ..layouts import serving
from ..layouts.side_files import LR_SCHEDULER
from ..layouts.source import Source
from ..model.checkpoint import MASTER, WEIGHT
from ..model.notes import Notes
from ..model.tensor import Tensor
from ..options import PeekOptions
from .reports import PeekReport, TensorSummary
from .summaries import stage_summaries

Listed = tuple[str, str, str, Tensor]
"""File, key, name and tensor."""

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
        source = Source(options.path, options, notes)
        if source.lone_file:
            return _peek_file(source.roots[0], options)
        if ranks := serving.rank_sources(source):
            return _peek_ranks(source, ranks, options)
        return _peek_checkpoint(extract(options.path, options, notes), options, notes)


def _contents(path: Path) -> Iterator[tuple[str, Any]]:
    if is_safetensors(path):
        return ((key, Named("", tensor)) for key, tensor in read_safetensors(path).tensors.items())
    return (("/".join(keys), value) for keys, value in leaves(read_saved(path)))


def _tensors(file: str, contents: Iterable[tuple[str, Any]]) -> Iterator[Listed]:
    return ((file, key, v.name, v.tensor) for key, v in contents if isinstance(v, Named))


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
    from ..model.values import md5

    return md5(tensor)


def _report(
    path: Iterable[Path], layout: str, tensors: list[Listed], options: PeekOptions
) -> PeekReport:
    return PeekReport(
        path=list(map(str, path)),
        layout=layout,
        dtypes=sorted({tensor.dtype for *_, tensor in tensors}),
        bytes=sum(tensor.nbytes for *_, tensor in tensors),
        tensor_count=len(tensors),
        tensors=_listing(tensors, options),
    )


def _shown(value: Any) -> str:
    if isinstance(value, Instance):
        return value.name
    if isinstance(value, list | tuple) and any(isinstance(item, Instance) for item in value):
        return f"[{', '.join(map(_shown, value[:4]))}]"
    return repr(value.value if isinstance(value, Scalar) else value)[:200]


def _peek_file(path: Path, options: PeekOptions) -> PeekReport:
    contents = list(_contents(path))
    values = {
        key: _shown(v) for key, v in contents if not isinstance(v, Named) and (key or v != {})
    }
    report = _report([path], "file", list(_tensors(path.name, contents)), options)
    return dataclasses.replace(report, values=values)


def _peek_ranks(source: Source, ranks: dict[int, Source], options: PeekOptions) -> PeekReport:
    tensors = [
        (serving.folder_name(rank), key, "", tensor)
        for rank, folder in ranks.items()
        for key, tensor in serving.read_rank(folder).items()
    ]
    degrees = {"ranks": len(ranks)} | serving.recorded_sizes(next(iter(ranks.values())))
    return dataclasses.replace(
        _report(source.roots, serving.NAME, tensors, options), degrees=degrees
    )


def _as_stored(found: Extraction) -> Iterator[Listed]:
    if found.layout.lists_whole_tensors:
        yield from (("", *listed) for listed in found.layout.lists_whole_tensors(found.source))
        return
    for name in sorted(found.source.tensor_files):
        yield from _tensors(name, _contents(found.source.files[name]))


def _peek_checkpoint(found: Extraction, options: PeekOptions, notes: Notes) -> PeekReport:
    checkpoint, family = found.checkpoint, family_of(found.checkpoint)
    parameters = [parameter for _, parameter in checkpoint.parameters()]
    roles = {role for parameter in parameters for role in parameter.state}
    slots = sorted(roles - {WEIGHT, MASTER})
    kinds = (name for slot, name in _OPTIMIZERS.items() if any(s.startswith(slot) for s in slots))
    degrees = checkpoint.degrees.as_dict()
    if "ranks" in checkpoint.dialect:
        degrees["ranks"] = int(checkpoint.dialect["ranks"])
    is_sharded = checkpoint.degrees.sharding > 1 or checkpoint.sharding.kind != "v1"
    return PeekReport(
        path=list(map(str, found.source.roots)),
        layout=checkpoint.layout,
        degrees=degrees,
        sharding_kind=checkpoint.sharding.kind if is_sharded else None,
        family=family.name if family else None,
        step=checkpoint.step,
        dtypes=sorted({parameter.first.dtype for parameter in parameters}),
        optimizer=next(kinds, "unknown" if slots else "SGD") if checkpoint.has_optimizer else None,
        slots=slots,
        master_weights=MASTER in roles,
        lr_scheduler=LR_SCHEDULER in checkpoint.optimizer_extras,
        bytes=sum(size for size, _ in found.fingerprints.values()),
        tensor_count=sum(len(parameter.state) for parameter in parameters),
        stages=stage_summaries(checkpoint),
        assumptions=[f"{guess.text} ({guess.flag})" for guess in checkpoint.guesses.values()],
        notices=[*notes.notices, *notes.losses],
        tensors=_listing(_as_stored(found), options),
    )
