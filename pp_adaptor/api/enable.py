"""Makes a Trainer of PaddleFormers or PaddleNLP resume any checkpoint, for `pp_adaptor.enable`.

The library's `train` is wrapped once, on the library's own class, so that it is also reached from
a subclass's `train`. The wrapper acts only for a Trainer that has been enabled. It runs the real
`train` as a fresh start, in which the Trainer loads nothing, and loads as `resume` does:

- Weights alone are loaded first. The Trainer then makes its master weights from them.
- A whole training state is loaded once the Trainer has wrapped the model and the optimizer, since
  only then is it known which part of the optimizer's state a rank keeps.
"""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, refusing_unreadable_files
from ..extract import Extraction
from ..live.loading import LOAD_WEIGHTS_ALONE
from ..live.trainer import arguments, hooks, job_model, old_job, progress
from ..live.trainer.loop import resuming_in_loop
from ..live.trainer.random_state import copy_random_state
from ..live.trainer.ranks import failing_together, refuse_disagreement
from ..model.notes import Notes
from ..paths import AnyPath
from .resume import index_checkpoint, list_warnings, load_checkpoint, load_or_retry_whole

_SETTINGS = "_pp_adapt_settings"
"""An enabled Trainer, or class of Trainers, has its `_Settings` under this attribute."""
_WRAPPER_MARK = "_is_wrapped_by_pp_adapt"


@dataclass(frozen=True)
class _Settings:
    """These are the options that `enable` was called with."""

    family: AnyPath | None


def run_enable(trainer: Any, family: AnyPath | None) -> None:
    """Enables a Trainer, or every Trainer of a class. A second call only replaces the settings."""
    library_class = hooks.find_library_class(trainer)
    hooks.check_hooks(trainer)
    if not hasattr(trainer, _SETTINGS):
        hooks.refuse_replaced_train(trainer)
    if not hasattr(library_class.train, _WRAPPER_MARK):
        library_class.train = _wrap_train(library_class.train)
    setattr(trainer, _SETTINGS, _Settings(family))


def _wrap_train(library_train: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(library_train)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, _SETTINGS):
            return library_train(self, *args, **kwargs)
        call = inspect.signature(library_train).bind(self, *args, **kwargs)
        path = arguments.choose_checkpoint(call.arguments.get(hooks.CHECKPOINT_ARGUMENT), self.args)
        call.arguments[hooks.CHECKPOINT_ARGUMENT] = None
        train_afresh = functools.partial(library_train, *call.args, **call.kwargs)
        if path is None:
            refuse_disagreement("without a checkpoint")
            return train_afresh()
        refuse_disagreement("from a checkpoint")
        return _Resumption(self).train_from(path, train_afresh)

    setattr(train, _WRAPPER_MARK, True)
    return train


class _Resumption:
    """A resumption is one rank's work in one call of `train` that has a checkpoint."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.notes = Notes()
        # The module that defines the library's Trainer provides `logger` and `TrainerState`.
        self.library_module = sys.modules[hooks.find_library_class(trainer).__module__]

    def train_from(self, path: Any, train_afresh: Callable[[], Any]) -> Any:
        """Trains from the checkpoint. `train_afresh` is the library's `train`, without one."""
        args = self.trainer.args
        wants_optimizer = not args.ignore_load_lr_and_optim
        with failing_together():
            # Where a class was enabled, this Trainer may be of a subclass that was never checked.
            hooks.check_hooks(self.trainer)
            arguments.refuse_unsupported_arguments(args)
            if path is True:  # The caller has asked for the last save in the output folder.
                path = arguments.find_last_save(args, self.notes)
            index = functools.partial(self._index_checkpoint, path, wants_optimizer)
            extraction = index(for_model=self.trainer.model)

        if wants_optimizer and extraction.model.has_optimizer:
            refuse_disagreement(f"with the optimizer state of step {extraction.model.step}")
            return self._continue_training(extraction, index, train_afresh)
        refuse_disagreement(f"from the weights of step {extraction.model.step or 0}")
        with failing_together():
            load_or_retry_whole(self._load_weights, extraction, index_whole=index)
        return train_afresh()

    def _index_checkpoint(
        self, path: Any, wants_optimizer: bool, for_model: Any = None
    ) -> Extraction:
        """Indexes the checkpoint. With `for_model`, only that model's part may be indexed."""
        model = self.trainer.model
        index = functools.partial(
            index_checkpoint, notes=self.notes, needs_optimizer=wants_optimizer, for_model=for_model
        )
        extraction = index(path, getattr(self.trainer, _SETTINGS).family)
        if family := job_model.find_better_family(extraction, model):
            extraction = index(path, family)
        return job_model.lend_head_counts(extraction, model)

    def _load_weights(self, extraction: Extraction) -> None:
        if not self.trainer.args.ignore_load_lr_and_optim:
            progress.check_weights_only_source(extraction, self.notes)
        if self.trainer.state.global_step > 0:
            raise InputError(
                "this Trainer has trained already, and its optimizer state does not fit other "
                f"weights\nBuild a new one to start from {extraction.storage}."
            )
        load_checkpoint(self.trainer.model, None, extraction, self.notes)
        self._report(f"starting at step 0 from {extraction.storage}", has_optimizer=False)

    def _continue_training(
        self,
        extraction: Extraction,
        index_whole: Callable[[], Extraction],
        train_afresh: Callable[[], Any],
    ) -> Any:
        with failing_together(), refusing_unreadable_files():
            arguments.refuse_losing_averages(self.trainer.args, extraction)
            step = progress.find_step(extraction, self.notes)
            state = progress.read_trainer_state(extraction, step, self.library_module.TrainerState)
            random_state_files = copy_random_state(extraction)
            old_job.warn_of_other_data(self.trainer, extraction, step, self.notes)
            old_job.warn_of_old_best_model(self.trainer.args, extraction, state, self.notes)

        def load(wrapped_model: Any) -> None:
            load_state = functools.partial(self._load_training_state, step, wrapped_model)
            load_or_retry_whole(load_state, extraction, index_whole)

        with resuming_in_loop(self.trainer, state, random_state_files, load):
            return train_afresh()

    def _load_training_state(self, step: int, wrapped_model: Any, extraction: Extraction) -> None:
        trainer = self.trainer
        scheduler = trainer.lr_scheduler
        extraction = progress.supply_scheduler_state(extraction, scheduler, step, self.notes)
        try:
            with job_model.freezing_unused_layers(extraction, wrapped_model, self.notes):
                load_checkpoint(wrapped_model, trainer.optimizer, extraction, self.notes)
        except InputError as error:
            # The remedy that suits a caller of `resume` cannot be followed in a Trainer.
            problems = [
                problem.replace(LOAD_WEIGHTS_ALONE, progress.START_AT_ZERO)
                for problem in error.problems
            ]
            raise InputError(*problems) from None
        with refusing_unreadable_files():
            progress.load_scaler(trainer, extraction, self.notes)
        self._report(f"going on at step {step} from {extraction.storage}", has_optimizer=True)

    def _report(self, outcome: str, *, has_optimizer: bool) -> None:
        self.library_module.logger.info(f"pp-adapt: {outcome}")
        for message in list_warnings(self.notes, has_optimizer):
            warnings.warn(message, stacklevel=1)
