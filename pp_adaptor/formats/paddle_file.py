"""The dictionaries that paddle.save writes: tensors with names, in one of two forms."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any

from msgspec import Struct

from ..errors import InputError
from ..model.tensor import Array, Tensor, concatenate
from .alignment import aligned
from .output import OutputFile
from .pickle_objects import is_shape
from .pickle_reader import read_pickle
from .pickle_writer import Pickled, lay_out

NAME_TABLE = "StructuredToParameterName@@"
BIG_PARTS = "UnpackBigParamInfor@@"


class Named(Struct, frozen=True, gc=False):
    """A tensor and the name that Paddle gave it, which is empty where the file has none."""

    name: str
    tensor: Tensor


class NamedArray(Struct, frozen=True, gc=False):
    """As Named, on the way out."""

    name: str
    array: Array


def read_saved(path: Path) -> Any:
    """What the file holds, with a Named for each tensor."""
    saved = read_pickle(path)
    if not isinstance(saved, dict):
        return _named(saved)
    try:
        _join_big_parts(saved)
        names = dict(saved.pop(NAME_TABLE, {}))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"{path}: its table of tensor names or parts is damaged") from None
    return {key: _named(value, names.get(key)) for key, value in saved.items()}


def read_state_dict(path: Path) -> dict[str, Any]:
    saved = read_saved(path)
    if not isinstance(saved, dict) or not all(isinstance(key, str) for key in saved):
        raise InputError(f"{path}: expected a state dict, found {type(saved).__name__}")
    return saved


def read_tensors(path: Path) -> dict[str, Named]:
    """A flat state dict that holds nothing but tensors."""
    saved = read_state_dict(path)
    for key, value in saved.items():
        if not isinstance(value, Named):
            raise InputError(f"{path}: expected a tensor at {key}, found {type(value).__name__}")
    return saved


def leaves(saved: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every tensor and plain value with the keys that lead to it."""
    if isinstance(saved, dict) and saved:
        for key, value in saved.items():
            yield from leaves(value, (*path, str(key)))
    elif isinstance(saved, list | tuple) and _has_branches(saved):
        yield from leaves(dict(enumerate(saved)), path)
    else:
        yield path, saved


def _has_branches(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_branches, value))
    return isinstance(value, Named | dict)


def unnamed(saved: Any) -> Any:
    """Undoes read_saved, for state that is carried along as it is."""
    if isinstance(saved, Named):
        return (saved.name, saved.tensor) if saved.name else saved.tensor
    if isinstance(saved, dict):
        return type(saved)((key, unnamed(value)) for key, value in saved.items())
    return type(saved)(map(unnamed, saved)) if isinstance(saved, list | tuple) else saved


StateDict = Mapping[str, NamedArray | Mapping[str, NamedArray] | Pickled]


def state_dict_file(path: str, state: StateDict) -> OutputFile:
    """Takes the form that paddle.save would: paddle.load cannot read a mixture."""
    is_flat = all(
        isinstance(value, NamedArray) or _is_plain_dict(value) for value in state.values()
    )
    if not is_flat:
        return _pickle_file(path, {key: _paired(value) for key, value in state.items()})
    names = {
        key: value.name or f"generated_tensor_{number}"
        for number, (key, value) in enumerate(state.items())
        if isinstance(value, NamedArray)
    }
    bare = {key: v.array if isinstance(v, NamedArray) else v for key, v in state.items()}
    return _pickle_file(path, {**bare, NAME_TABLE: names})


def _pickle_file(path: str, saved: dict[str, Any]) -> OutputFile:
    parts = lay_out(saved)
    return OutputFile(path, aligned(parts), unpadded=parts)


def _is_plain_dict(value: object) -> bool:
    return isinstance(value, Pickled) and value.is_plain_dict


def _paired(value: NamedArray | Mapping[str, NamedArray] | Pickled) -> Any:
    if isinstance(value, NamedArray):
        return value.name, value.array
    return value if isinstance(value, Pickled) else {k: _paired(v) for k, v in value.items()}


def _named(value: Any, name: Any = None) -> Any:
    match value:
        case Tensor():
            return Named(name if isinstance(name, str) else "", value)
        case tuple([str(own_name), Tensor() as tensor]):
            return Named(own_name, tensor)
        case dict():
            return type(value)((key, _named(item)) for key, item in value.items())
        case list() | tuple():
            return type(value)(map(_named, value))
    return value


def _join_big_parts(saved: dict[Any, Any]) -> None:
    """Protocols 2 and 3 cannot hold an array over 1 GiB, so Paddle cuts it up."""
    cuts = saved.pop(BIG_PARTS, {})
    if not cuts:
        return
    for key, cut in cuts.items():
        saved[key] = _joined([saved.pop(part) for part in cut["slices"]], tuple(cut["OriginShape"]))
    # The parts are listed last, but sharding owners depend on the order of the keys.
    for key in saved.get(NAME_TABLE, ()):
        if key in saved:
            saved[key] = saved.pop(key)


def _joined(parts: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    are_alike = all(part.dtype == parts[0].dtype and len(part.shape) == 1 for part in parts)
    if not are_alike or not is_shape(shape) or prod(shape) != sum(part.size for part in parts):
        raise ValueError
    return concatenate(parts, 0).reshape(shape)
