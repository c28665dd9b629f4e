"""This module holds what the advice of every layout (checkpoint format) has in common.

Advice tells the user how to resume from the target, which is the converted checkpoint. The command
prints only the next steps, in three lines at most, so that a warning stands out. General remarks
are in the manual and in --json.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...conventions.keys import WRAPPER_PREFIX
from ...model.job import Job
from ...model.model import Model

KEEP_BATCH = "Keep the global batch size: the trainer finds its place in the data from the step."


@dataclass(frozen=True)
class Advice:
    """This is a layout's advice on one target, in a short form and in a full one."""

    next_steps: Sequence[str]
    """`next_steps` says what the user must do with this target. These lines are printed."""
    all_lines: Sequence[str]
    """`all_lines` has the same steps, one to a line, and then the general remarks."""

    @classmethod
    def from_steps(cls, steps: Sequence[str], remarks: Sequence[str] = ()) -> Advice:
        """Returns advice whose steps are few enough to be printed as they are."""
        return cls(next_steps=steps, all_lines=[*steps, *remarks])


def spell_arguments(arguments: Mapping[str, object]) -> str:
    """Returns arguments as a user would type them: `a=1, b=2`."""
    return ", ".join(f"{name}={value}" for name, value in arguments.items())


def phrase_launch(model: Model, arguments: Mapping[str, object]) -> str:
    """Returns how to launch the next job, such as `Resume with a=1, b=2`, with no full stop."""
    if model.has_optimizer:
        return f"Resume with {spell_arguments(arguments)}"
    return f"Load it in a job with {spell_arguments(arguments)}"


def advise_on_key_prefix(source_job: Job, target_has_prefix: bool) -> list[str]:
    """Returns a line on what to load into, if the keys gain or lose the prefix of fleet's wrapper.

    Paddle only warns of a key that it does not find, so the wrong model would keep random weights.
    """
    if target_has_prefix == source_job.files.had_wrapper_prefix:
        return []
    if target_has_prefix:
        return [
            f"The keys now start with `{WRAPPER_PREFIX}`: load them into "
            "fleet.distributed_model(model), since the bare model would skip them all."
        ]
    return [
        f"The keys no longer start with `{WRAPPER_PREFIX}`: load them into the bare model, and not "
        "into fleet.distributed_model(model)."
    ]
