"""Starts a Trainer's training loop at a checkpoint's step.

The loop reads the step and the random state from a folder, and then skips the data that was used.
The checkpoint may have those files in another form, or lack them. So each rank gives its loop a
small temporary folder of its own, which holds no weights.
"""

from __future__ import annotations

import inspect
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...layouts.common.side_files import TRAINER_STATE
from .hooks import CHECKPOINT_ARGUMENT, CONVERT_INSTEAD, LOOP
from .ranks import failing_together


@contextmanager
def resuming_in_loop(
    trainer: Any,
    state: dict[str, Any],
    random_state_files: dict[str, bytes],
    load: Callable[[Any], None],
) -> Iterator[None]:
    """Makes a `train` that starts without a checkpoint in this context resume from `state`.

    `state` has the fields of a TrainerState. `load` is called with the wrapped model, just before
    the loop. The optimizer is wrapped by then.
    """
    run_loop = getattr(trainer, LOOP)

    def load_and_run_loop(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(run_loop).bind(*args, **kwargs)
        with ExitStack() as stack:
            with failing_together():
                load(call.arguments["model"])
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="pp-adapt-"))
                _write_files(Path(folder), state, random_state_files)
            call.arguments[CHECKPOINT_ARGUMENT] = folder
            with _checking_first_step(trainer, state["global_step"]):
                return run_loop(*call.args, **call.kwargs)

    with _replacing_method(trainer, LOOP, load_and_run_loop):
        yield


def _write_files(folder: Path, state: dict[str, Any], random_state_files: dict[str, bytes]) -> None:
    # A pickled history may hold values that JSON has no form for. They are only ever shown.
    state_text = json.dumps(state, skipkeys=True, default=str)
    (folder / TRAINER_STATE).write_text(state_text, encoding="utf-8")
    for name, content in random_state_files.items():
        (folder / name).write_bytes(content)


@contextmanager
def _checking_first_step(trainer: Any, step: int) -> Iterator[None]:
    """Raises if the loop would not start at `step`, since it would then repeat the old data."""
    begin_training = trainer.callback_handler.on_train_begin

    def check_and_begin_training(*args: Any, **kwargs: Any) -> Any:
        if trainer.state.global_step != step:
            raise InputError(
                f"the Trainer is not recognised: it was given step {step}, but would start at "
                f"step {trainer.state.global_step}\n{CONVERT_INSTEAD}"
            )
        return begin_training(*args, **kwargs)

    with _replacing_method(trainer.callback_handler, "on_train_begin", check_and_begin_training):
        yield


@contextmanager
def _replacing_method(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Hides a method behind an attribute of this one object, until the block ends."""
    attributes = vars(owner)
    earlier_replacement = attributes.get(name)
    attributes[name] = replacement
    try:
        yield
    finally:
        del attributes[name]
        if earlier_replacement is not None:
            attributes[name] = earlier_replacement
