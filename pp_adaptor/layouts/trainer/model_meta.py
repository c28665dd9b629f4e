"""model_meta.json, which save_sharded_model adds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from ...conventions.names import is_buffer
from ...errors import InputError
from ...families.splits import Splits
from ...formats.json_file import read_json
from ...formats.paddle_file import Named
from ...formats.pickle_objects import is_shape
from ...model.model import Parameter
from ...model.sharding import ShardingV2
from ...model.tensor import Tensor
from ..common.layout import WriteContext
from ..common.rank_writer import StageWriter
from .file_names import Place, meta_key

_CODES = {"bool": 1, "uint8": 2, "int8": 3, "int16": 5, "int32": 7, "int64": 9, "float32": 10}
_CODES |= {"float64": 11, "float16": 15, "bfloat16": 16}
# Paddle 2 numbered its types otherwise. Only a weight with a master weight is ever looked up.
_HALF_BY_CODE = {15: "float16", 16: "bfloat16", 4: "float16", 22: "bfloat16"}


class _Described(Struct, array_like=True):
    """The libraries add different numbers of further items."""

    shape: tuple[int, ...] = ()
    code: int = 0


class StageMeta(Struct):
    structure_name_mapping: dict[str, str]
    param_meta: dict[str, _Described] = {}

    def declared(self) -> dict[str, Named]:
        """The stage's keys in order. A weight that no file holds stays without pieces."""
        declared = {}
        for key, name in self.structure_name_mapping.items():
            shape, code = astuple(self.param_meta.get(key, _Described()))
            dtype = _HALF_BY_CODE.get(code, "float32")
            declared[key] = Named(name, Tensor(dtype, shape if is_shape(shape) else ()))
        return declared


class ModelMeta(Struct):
    parallel_config: dict[str, Any] = {}
    sharding_metas: dict[str, StageMeta] = {}


def read_model_meta(path: Path) -> ModelMeta:
    try:
        return msgspec.convert(read_json(path), ModelMeta)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}") from None


def model_meta(context: WriteContext, stages: Sequence[StageWriter]) -> dict[str, Any]:
    degrees, splits = context.degrees, Splits(context.model, context.family)
    metas = [_stage_meta(writer, splits if degrees.mp > 1 else None) for writer in stages]
    return {
        "parallel_config": {
            "pp_degree": degrees.pp,
            "mp_degree": degrees.mp,
            "sharding_degree": degrees.sharding,
            "vpp_degree": 1,  # as the Trainer writes it, whatever the job's
        },
        "sharding_metas": {
            meta_key(Place(tp, stage)): meta
            for stage, meta in enumerate(metas)
            for tp in range(degrees.mp)
        },
    }


def _stage_meta(writer: StageWriter, splits: Splits | None) -> dict[str, Any]:
    def described(key: str, parameter: Parameter) -> list[object]:
        split = splits.find(key, parameter) if splits else None
        is_distributed = split is not None and split.axis is not None
        return [
            parameter.shape,
            _CODES.get(parameter.main_tensor.dtype, _CODES["int8"]),
            is_distributed,
        ]

    is_v2 = isinstance(writer.sharding_plan, ShardingV2)
    owned = zip(writer.tensors, writer.shares)
    owners = {} if is_v2 else {p.name: min(share) for (_, p), share in owned if not is_buffer(p)}
    return {
        "param2rank": owners,
        "structure_name_mapping": {key: p.name for key, p in writer.keys},
        "param_meta": {key: described(key, p) for key, p in writer.keys},
        "sharding_strategy": "ShardingV2" if is_v2 else "ShardingV1",
        "enable_overlap": False,
    }
