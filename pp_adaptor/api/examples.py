"""Gets an example of the target job: from a checkpoint of it, or from its own code.

An example is the model as that job holds it. It shows the keys and stages that the target must
have.
"""

from __future__ import annotations

from ..errors import InputError
from ..extract import extract
from ..hints import Hints
from ..live.asking import describe_job_model
from ..live.example import make_live_example
from ..model.job import Degrees
from ..model.notes import Notes
from ..paths import AnyPath
from ..segment.example import Example
from ..segment.work import Checkpoint


def read_like_example(like: AnyPath | None, function: str | None, hints: Hints) -> Example | None:
    """Reads the checkpoint that --like names, if any.

    `function` is the value of --model, which names a Python function that builds the model. `hints`
    are the command-line options that describe a checkpoint, such as --family.
    """
    if like and function:
        raise InputError("--like and --model both describe the target job\nPass one of them.")
    if not like:
        return None
    # No model is running here. `has_live_model` is passed to skip the checks for missing files,
    # such as a stage with no optimizer state: the target job saved this checkpoint, so we trust it.
    extraction = extract(like, hints, Notes(), has_live_model=True)
    return Example(extraction.model, extraction.job)


def build_live_example(function: str, degrees: Degrees, source: Checkpoint) -> Example:
    """Makes the example by calling the --model function, as the target job would.

    `degrees` are that job's degrees of parallelism. `source` is the checkpoint to convert, which
    supplies the example's architecture, config and head counts.
    """
    stages = describe_job_model(function, degrees)
    return make_live_example(stages, degrees, source.model, source.job)
