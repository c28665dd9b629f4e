"""Defines the record that the steps of one conversion work on, and pass to each other.

A *step* is one action of the plan, such as a cast or a tensor-parallel join. A model's *form* is
its keys and shapes, which differ between libraries. A `Job` describes how a training job holds the
model: its parallel degrees, its pipeline, its library and its file format.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..families.catalog import load_job_family
from ..families.family import Family
from ..families.serving import ServingPlan
from ..model.job import Job
from ..model.model import Model, Value
from ..model.notes import Notes
from ..model.request import Request
from .example import Example
from .replicas import Replicas

WHOLE = 1
"""This is the `part_count` when tensors are whole, and not split for tensor parallelism."""


class Checkpoint(NamedTuple):
    """A checkpoint is a model together with the job that holds it."""

    model: Model
    job: Job


@dataclass(kw_only=True)
class Work:
    """Each step reads this record, and replaces those of its fields that it changes."""

    model: Model
    source: Job
    """Steps update this job's library and pipeline to suit the model's form. Its degrees stay."""
    target: Job
    """This job's degrees are set from the start. A late step assigns layers to its stages."""
    request: Request
    """This has the options that the user passed, such as --dst_pp."""
    example: Example | None
    """This has the keys and shapes that the target job expects, from --like, --model or resume."""
    adapter: Checkpoint | None
    """This is the adapter to merge, unless the source holds it itself."""
    earlier_weights: Sequence[Mapping[str, Value]] = ()
    """These are the weights of an average's other sources, by the keys of the model."""
    replicas: Replicas
    """This compares and merges the copies that several ranks have of one tensor."""
    notes: Notes
    """This collects the assumptions, notices and losses to report to the user."""

    had_pipeline_keys: bool
    """This is set when the source was saved with a PipelineLayer's keys."""
    part_count: int
    """This many tensor-parallel parts make up a split tensor at present."""
    is_rebuilt: bool = False
    """This is set once a step has given the model another library's form than the source's."""
    has_changed_form: bool = False
    """This is set once any step may have changed a key or a shape, as a rule of --rules does."""
    serving_plan: ServingPlan | None = None
    """The last step sets this, if the target is split across ranks for inference."""

    @property
    def keeps_optimizer(self) -> bool:
        """This is true when the target has a place for optimizer state, and the user wants it."""
        return self.target.files.can_hold_optimizer and not self.request.drops_optimizer

    @property
    def family(self) -> Family | None:
        """The family describes the architecture, in the form that the model has at present."""
        return load_job_family(self.model, self.source)
