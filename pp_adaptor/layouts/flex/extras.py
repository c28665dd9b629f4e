"""What PaddleFormers' Trainer adds to a flex checkpoint, or leaves out of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ...conventions.config import dtype_of
from ...formats.json_file import json_file
from ...formats.output import OutputFile
from ...model.dtypes import HALF
from ...model.facts import Doubt
from ...model.model import EMA, MASTER, WEIGHT, Model, Parameter
from ..common import trainer_files
from ..common.layout import WriteContext
from ..common.source import Source
from .dialect import EMA_FOLDER, MASTER_ROLE, MODEL_META
from .gather import METADATA_NAME, Gathered, gather_folder
from .states import TensorsByRole


def ema_tensors(source: Source) -> dict[str, Gathered]:
    names = (name.removeprefix(EMA_FOLDER) for name in source.files if name.startswith(EMA_FOLDER))
    return gather_folder(source, EMA_FOLDER)[0] if any(map(METADATA_NAME.fullmatch, names)) else {}


def add_ema(states: Mapping[str, TensorsByRole], source: Source) -> None:
    """It has a master weight's key where there is one, and the weight's own where not."""
    for key, gathered in ema_tensors(source).items():
        state = states.get(key) or states.get(key.removesuffix(f".{MASTER_ROLE}"))
        if state is None or state.setdefault(EMA, gathered) is not gathered:
            source.add_mismatch(
                f"{source.locate(EMA_FOLDER)}: {key} belongs to no weight, or repeats another "
                "average"
            )


def with_weights_from_masters(
    parameters: list[Parameter], model: Model
) -> tuple[list[Parameter], Doubt | None]:
    """A job that makes its half-precision weights anew when it resumes may leave them out."""
    saved = (
        p.main_tensor.dtype for p in parameters if WEIGHT in p.state and p.main_tensor.dtype in HALF
    )
    shown = next(saved, None) or dtype_of(model.config or {})
    dtype = shown if shown in HALF else "bfloat16"

    def completed(parameter: Parameter) -> Parameter:
        if not lacks_weight(parameter):
            return parameter
        weight = tuple(master.cast(dtype) for master in parameter.state[MASTER])
        return replace(parameter, state={WEIGHT: weight} | parameter.state)

    doubt = Doubt(
        "the weights, of which only master weights were saved, are bfloat16",
        "If not, pass --dtype, or --config with their dtype.",
    )
    return list(map(completed, parameters)), None if shown in HALF else doubt


def lacks_weight(parameter: Parameter) -> bool:
    return WEIGHT not in parameter.state and MASTER in parameter.state


def ema_files(context: WriteContext) -> Iterator[OutputFile]:
    if any(EMA in parameter.state for _, parameter in context.model.parameters()):
        yield _model_meta(context)
        return
    unread = [name for name in context.source.list_side_files() if name.startswith(EMA_FOLDER)]
    if unread and context.model.has_optimizer and trainer_files.is_same_job(context):
        kept = [*unread, *[MODEL_META] * (MODEL_META in context.source.files)]
        yield from (context.copy_source_file(name, name) for name in kept)


def _model_meta(context: WriteContext) -> OutputFile:
    """At equal degrees each rank would open its own EMA file, and ignore the metadata.

    A key that the Trainer does not know makes it load by the metadata, which is always right.
    """
    degrees = context.degrees
    config = {f"{name}_degree": getattr(degrees, name) for name in ("pp", "mp", "sharding", "ep")}
    config["moe_sharding_degree"] = degrees.mp * degrees.sharding // degrees.ep
    if degrees.mp * degrees.sharding % degrees.ep:  # It refuses such degrees, if it finds them.
        del config["ep_degree"]
    return json_file(MODEL_META, {"parallel_config": config | {"load_by_metadata": True}})
