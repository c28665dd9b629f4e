"""Gets an example of the target job: from a checkpoint of it, or from its own code."""

from __future__ import annotations

from ..errors import InputError
from ..extract import extract
from ..hints import Hints
from ..live import asking
from ..live.example import example_of
from ..model.job import Degrees
from ..model.notes import Notes
from ..paths import AnyPath
from ..segment.like import Example
from ..segment.work import Checkpoint


def read_like_example(like: AnyPath | None, function: str | None, hints: Hints) -> Example | None:
    """Reads the checkpoint that --like names. `function` is the value of --model."""
    if like and function:
        raise InputError("--like and --model both describe the target job\nPass one of them.")
    if not like:
        return None
    # The job has saved this checkpoint itself, so nothing in it is taken for a lost file.
    extraction = extract(like, hints, Notes(), has_live_model=True)
    return Example(extraction.model, extraction.job)


def build_live_example(function: str, degrees: Degrees, source: Checkpoint) -> Example:
    """Calls the function that --model names, as a job of these degrees would."""
    stages = asking.ask(function, degrees)
    return example_of(stages, degrees, source.model, source.job)
