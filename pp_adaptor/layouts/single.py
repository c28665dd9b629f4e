"""One file of weights, .pdparams or safetensors, and perhaps a .pdopt of the same stem."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path, PurePath

from msgspec.structs import replace

from ..conventions.names import is_temporary
from ..errors import InputError, some
from ..formats.file_kinds import is_companion
from ..formats.output import OutputFile
from ..formats.paddle_file import Named, read_tensors
from ..formats.safetensors import is_safetensors, read_safetensors, safetensors_file
from ..model.checkpoint import WEIGHT, Checkpoint
from ..options import AdaptOptions
from ..rules.stages import arrange, stage_keys
from .layout import Layout, Writing
from .rank_reader import Rank, RankReader
from .rank_writer import StageWriter
from .side_files import config_files, read_base
from .source import Source

SUFFIXES = (".pdparams", ".safetensors")


def _candidates(source: Source) -> list[str]:
    if source.lone_file:
        return [source.lone_file]
    names = (name for name in source.names if name.lower().endswith(SUFFIXES))
    return [name for name in names if not is_companion(name) and not name.startswith(".")]


def _read_weights(path: Path) -> dict[str, Named]:
    if is_safetensors(path):
        return {key: Named("", tensor) for key, tensor in read_safetensors(path).tensors.items()}
    return read_tensors(path)


def _optimizer_name(source: Source, weights: str) -> str:
    usual = f"{PurePath(weights).stem}.pdopt"
    found = [n for n in source.names if n.lower().endswith(".pdopt") and not n.startswith(".")]
    if usual not in found and len(found) > 1:
        raise InputError(f"{source}: which of {some(found)} goes with {weights}?\nName it {usual}.")
    return found[0] if len(found) == 1 else usual


def _read(source: Source) -> Checkpoint:
    name, *others = _candidates(source)
    if others:
        raise InputError(f"{source} holds several models: {some([name, *others])}\nPass one file.")
    if name.lower().endswith(".pdopt"):
        raise InputError(f"{source}: this is an optimizer's file\nPass its .pdparams instead.")
    base, weights = read_base(source, "single"), source.read(name, _read_weights, tensors=True)
    optimizer = _optimizer_name(source, name)
    has_optimizer = optimizer in source.files and not is_safetensors(source.where(name))
    reader = RankReader(source, 1)
    rank = Rank(
        source.where(name), weights or {}, optimizer if has_optimizer else None, weights is not None
    )
    parameters = reader.stage([[rank]])
    base = replace(reader.finish(base), ordered=not is_safetensors(source.where(name)))
    if all(is_temporary(parameter.name) for parameter in parameters):
        parameters = [replace(parameter, name="") for parameter in parameters]
    if all(parameter.key.startswith("_layers.") for parameter in parameters):
        parameters = [replace(p, key=p.key.removeprefix("_layers.")) for p in parameters]
    return arrange(base, [parameters], source.hints, source.twins)


def target_file(options: AdaptOptions) -> str | None:
    """The file's name, where the target is a file and no folder."""
    name = PurePath(options.dst_path or "").name
    return name if name.lower().endswith(SUFFIXES) else None


def _weights_name(options: AdaptOptions) -> str:
    name = target_file(options)
    if name and options.dst_format and not name.lower().endswith(options.dst_format):
        raise InputError(f"--dst_format is {options.dst_format}, but --dst_path names {name}")
    usual = "model.safetensors" if options.dst_format == "safetensors" else "model_state.pdparams"
    return name or usual


def _is_pickle(options: AdaptOptions) -> bool:
    return _weights_name(options).lower().endswith(".pdparams")


def _write(target: Checkpoint, writing: Writing) -> Iterator[OutputFile]:
    keys, name = stage_keys(target, 0), _weights_name(writing.options)
    if _is_pickle(writing.options):
        writer = StageWriter(target, keys)
        yield writer.weights(name, 0)
        if target.has_optimizer:
            yield writer.optimizer(f"{PurePath(name).stem}.pdopt", 0, 0)
    else:
        yield safetensors_file(name, {key: p.state[WEIGHT][0] for key, p in keys}, "np")
    if not target_file(writing.options):
        yield from config_files(target, tp=1, pipe=False)


def _advise(target: Checkpoint, writing: Writing) -> list[str]:
    keys = "a PipelineLayer of one stage" if target.indexed else "the unpipelined model"
    return [f"{_weights_name(writing.options)} has the keys of {keys}."]


LAYOUT = Layout(
    name="single",
    recognises=lambda source: bool(_candidates(source)),
    read=_read,
    write=_write,
    advise=_advise,
    tensor_files=r"model(_state)?\.(pdparams|pdopt|safetensors)",
    keys="model if known",
    holds_optimizer=_is_pickle,
)
