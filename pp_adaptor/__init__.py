"""Re-lays PaddlePaddle training checkpoints offline, on a CPU box.

The public API is what `__all__` lists, `pp_adaptor.arrays` and `pp_adaptor.compat`.
A command's function takes its flags as keyword arguments, and prints nothing.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from .api.listener import Listener
from .api.options import AdaptOptions, PeekOptions, SplitOptions, VerifyOptions
from .api.reports import AdaptReport, PeekReport, VerifyReport
from .errors import AdaptError, InputError, WriteError
from .paths import AnyPath
from .version import __version__

__all__ = [
    "AdaptError",
    "AdaptReport",
    "InputError",
    "PeekReport",
    "VerifyReport",
    "WriteError",
    "__version__",
    "adapt",
    "peek",
    "resume",
    "split",
    "verify",
]

_P = ParamSpec("_P")
_Options = TypeVar("_Options")
_Report = TypeVar("_Report")


def _taking(
    options: Callable[_P, _Options],
) -> Callable[[Callable[[_Options], _Report]], Callable[_P, _Report]]:
    """Gives a function the fields of an options class as its own typed arguments."""

    def decorate(run: Callable[[_Options], _Report]) -> Callable[_P, _Report]:
        @wraps(run)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _Report:
            return run(options(*args, **kwargs))

        returns = run.__annotations__["return"]
        vars(call)["__signature__"] = inspect.signature(options).replace(return_annotation=returns)
        return call

    return decorate


# Each imports its work when it is called, so that `pp-adapt --help` loads none of it.


@_taking(AdaptOptions)
def adapt(options: AdaptOptions) -> AdaptReport:
    """Converts a checkpoint to other degrees or another layout.

    Raises InputError, with nothing changed, or WriteError, after which the same call goes on.
    """
    from .api.adapt import run_adapt

    return run_adapt(options, Listener())


@_taking(PeekOptions)
def peek(options: PeekOptions) -> PeekReport:
    """Says what a checkpoint or a file holds."""
    from .api.peek import run_peek

    return run_peek(options)


@_taking(VerifyOptions)
def verify(options: VerifyOptions) -> VerifyReport:
    """Says whether two checkpoints hold the same training state, or whether one is sound."""
    from .api.verify import run_verify

    return run_verify(options)


@_taking(SplitOptions)
def split(options: SplitOptions) -> AdaptReport:
    """Writes per-rank weights for serving."""
    from .api.split import run_split

    return run_split(options, Listener())


def resume(
    model: Any, optimizer: Any, path: AnyPath | Sequence[AnyPath], family: AnyPath | None = None
) -> tuple[int | None, int | None]:
    """Loads a checkpoint of any layout and degrees into a running job. Every rank calls it.

    Returns the step and the epoch, or None for one that the checkpoint does not record. With None
    for `optimizer`, only the weights are loaded. Raises InputError, with nothing changed, if a
    parameter or a slot has no source or the wrong shape.
    """
    from .api.resume import run_resume

    return run_resume(model, optimizer, path, family)
