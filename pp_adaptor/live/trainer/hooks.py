"""Checks that a Trainer resumes in the way that `enable` relies on.

A *hook* is a method of the Trainer that takes part in resuming. `enable` runs the library's `train`
as if there were no checkpoint, does the loading itself, and then lets the training loop read the
step. Whatever else the Trainer would have done with the checkpoint is left undone. So the source of
`train` and of the loop is searched for each *use* of the checkpoint, which is a call that is given
its path, and a use that is not known here is refused.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any, NoReturn

from ...errors import InputError, list_some
from ...families.catalog import load_libraries

CHECKPOINT_ARGUMENT = "resume_from_checkpoint"
LOOP = "_inner_training_loop"
CONVERT_INSTEAD = "Leave out pp_adaptor.enable, and convert the checkpoint with `pp-adapt adapt`."

_LOADERS = (
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_flex_checkpoint",
    "_load_scheduler",
    "_wrap_model_and_load_sharded_checkpoint",
)
"""`enable` does the work of these methods. Each library has only some of them."""

_NEEDED_USES = {
    "train": {f"self.{LOOP}", "self._load_from_checkpoint", "self._load_optimizer_and_scheduler"},
    LOOP: {"os.path.join(TRAINER_STATE_NAME)", "self._load_rng_state"},
}
_OPTIONAL_USES = {
    "train": {
        *(f"self.{name}" for name in _LOADERS),
        # These find or fetch the checkpoint.
        "self.prepare_resume_from_checkpoint",
        "download_recovery_ckpt_from_pdc",
        "os.makedirs",
        "os.path.exists",
        "shutil.rmtree",
        # These serve auto parallel and moving averages, which are refused by their settings.
        "dist.load_state_dict",
        "self.create_zcc_manager",
        "self.add_non_zcc_ema_callback",
        # This is given the path, and ignores it.
        "InterleaveGateUpCallback",
    },
    LOOP: set(),
}


def find_library_class(trainer: Any) -> Any:
    """Returns the library's own Trainer class, given a Trainer or a class of Trainers."""
    libraries = [library for library in load_libraries().values() if library.trainer]
    packages = {library.package for library in libraries if library.package}
    for base in reversed(_get_class(trainer).__mro__):
        package = base.__module__.partition(".")[0]
        if base.__name__ == "Trainer" and package in packages:
            return base
    raise InputError(
        f"expected a Trainer of PaddleFormers or PaddleNLP, found {_get_class(trainer).__name__}\n"
        "In a training loop of your own, call pp_adaptor.resume."
    )


def check_hooks(trainer: Any) -> None:
    """Refuses a Trainer, or a class of them, that may resume in a way that is not known here."""
    library_class = find_library_class(trainer)
    for name in _NEEDED_USES:
        _check_uses(library_class, name)
    if "model" not in inspect.signature(getattr(library_class, LOOP)).parameters:
        _refuse_version(library_class, f"{LOOP} has no argument named model")
    _refuse_replaced_hooks(trainer, library_class)
    _check_train_is_reached(trainer, library_class)


def refuse_replaced_train(trainer: Any) -> None:
    """Refuses a `train` that was set on the object, as it holds the library's unpatched `train`."""
    if not isinstance(trainer, type) and "train" in vars(trainer):
        raise InputError(
            "train has been replaced on this Trainer\nCall pp_adaptor.enable before replacing it."
        )


def _get_class(trainer: Any) -> type:
    if isinstance(trainer, type):
        return trainer
    return type(trainer)


def _refuse_version(library_class: type, difference: str) -> NoReturn:
    package = library_class.__module__.partition(".")[0]
    raise InputError(
        f"the Trainer of this version of {package} is not recognised: {difference}\n"
        f"{CONVERT_INSTEAD}"
    )


def _check_uses(library_class: type, name: str) -> None:
    """Refuses a method that does more, or less, with the checkpoint than is known."""
    method = getattr(library_class, name, None)
    if method is None:
        _refuse_version(library_class, f"it has no {name}")
    if CHECKPOINT_ARGUMENT not in inspect.signature(method).parameters:
        _refuse_version(library_class, f"{name} has no argument named {CHECKPOINT_ARGUMENT}")
    try:
        source = textwrap.dedent(inspect.getsource(method))
        uses = set(_list_uses(ast.parse(source)))
    except (OSError, TypeError, SyntaxError):
        _refuse_version(library_class, f"the source of {name} cannot be read")

    if unknown_uses := sorted(uses - _NEEDED_USES[name] - _OPTIONAL_USES[name]):
        _refuse_version(library_class, f"{name} gives the checkpoint to {list_some(unknown_uses)}")
    if missing_uses := sorted(_NEEDED_USES[name] - uses):
        _refuse_version(
            library_class, f"{name} does not give the checkpoint to {list_some(missing_uses)}"
        )
    for use in sorted(uses):
        if use.startswith("self.") and not getattr(library_class, use.removeprefix("self."), None):
            _refuse_version(library_class, f"it has no {use.removeprefix('self.')}")


def _list_uses(function: ast.AST) -> Iterator[str]:
    """Yields the name of each call that is given the checkpoint.

    A path join also names its file, as in `os.path.join(TRAINER_STATE_NAME)`.
    """
    for call in ast.walk(function):
        if not isinstance(call, ast.Call):
            continue
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        argument_texts = [ast.unparse(argument) for argument in arguments]
        if CHECKPOINT_ARGUMENT not in argument_texts:
            continue
        callee = ast.unparse(call.func)
        if callee == "os.path.join":
            yield f"{callee}({argument_texts[-1]})"
        else:
            yield callee


def _refuse_replaced_hooks(trainer: Any, library_class: type) -> None:
    """Refuses a loader or a loop that is not the library's own, as a subclass's would be."""
    for name in (*_LOADERS, LOOP):
        if not hasattr(trainer, name):
            continue
        module_name = getattr(getattr(trainer, name), "__module__", None)
        if module_name != library_class.__module__:
            raise InputError(
                f"{_get_class(trainer).__name__} has its own {name}, so it may restore something "
                f"that pp_adaptor.enable would not\n{CONVERT_INSTEAD}"
            )


def _check_train_is_reached(trainer: Any, library_class: type) -> None:
    """Refuses a subclass's `train` that bypasses the library's `train`, which `enable` patches."""
    trainer_class = _get_class(trainer)
    for subclass in trainer_class.__mro__:
        if subclass is library_class:
            return
        if "train" not in vars(subclass):
            continue
        code = getattr(inspect.unwrap(vars(subclass)["train"]), "__code__", None)
        mentioned_names = set(code.co_names) if code else set()
        mentions_train = "train" in mentioned_names
        mentions_hook = not mentioned_names.isdisjoint({*_LOADERS, LOOP})
        if not mentions_train or mentions_hook:
            raise InputError(
                f"{subclass.__name__} has its own train, which does not leave resuming to the "
                f"library's\n{CONVERT_INSTEAD}"
            )
