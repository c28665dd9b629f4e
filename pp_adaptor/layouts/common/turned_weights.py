"""PaddleFormers saves linear weights as PyTorch has them, and tags such a file `pt`.

Only the weights that its model class lists are turned. Their optimizer state never is.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ...conventions import patterns
from ...errors import InputError
from ...evidence import identified
from ...families.catalog import family_of
from ...families.family import Family
from ...model.job import Job
from ...model.model import Model, Parameter
from ...model.tensor import Tensor
from .source import Source

PYTORCH = "pt"


def listed_by(family: Family | None) -> list[str]:
    spec = family.file.huggingface if family else None
    return (family.build.saves_turned or spec.transposed) if family and spec else []


def turned(weights: Mapping[str, Tensor], listed: list[str]) -> dict[str, Tensor]:
    def is_turned(key: str, tensor: Tensor) -> bool:
        sublayer, _, leaf = key.rpartition(".")
        return leaf == "weight" and len(tensor.shape) == 2 and patterns.is_among(listed, sublayer)

    return {key: t.transpose() if is_turned(key, t) else t for key, t in weights.items()}


def listed_for(keys: Iterable[str], model: Model, job: Job, source: Source) -> list[str]:
    """For a source whose files are tagged so."""
    model, job = identified(model, job, [Parameter(key, "", {}) for key in keys], source.hints)
    if not (listed := listed_by(family_of(model, job))):
        raise InputError(
            f"{source}: some of its weights are saved transposed, and no family says which\n"
            "Pass a --family with a huggingface section, or save with save_to_hf=False."
        )
    source.notes.rely_on(model.family)
    return listed
