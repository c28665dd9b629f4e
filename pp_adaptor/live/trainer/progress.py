"""Reads how far a checkpoint's job had come: its step, its history, its schedule and its scaler.

The Trainer keeps the step and the history in its *state*, and works out the place in the data from
the step alone. Every file is read with pp-adapt's own pickle reader, which runs nothing.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import numpy as np
from msgspec.structs import replace

from ...conventions.save_names import TRAINER_SERIES, parse_save_name
from ...errors import InputError
from ...extract import Extraction
from ...families.catalog import load_libraries
from ...formats.json_file import read_json
from ...formats.pickle_objects import Instance, Scalar
from ...formats.pickle_reader import parse_pickle, read_pickle
from ...formats.pickle_writer import dump_pickle
from ...layouts.common.side_files import PICKLED_STATE, TRAINER_STATE
from ...model.model import LR_SCHEDULER
from ...model.notes import Notes
from ...model.tensor import Tensor
from ...model.values import Reader
from ...storage.locations import Location

START_AT_ZERO = "To start at step 0 from the weights alone, set ignore_load_lr_and_optim."

_SCALER = "scaler.pdparams"


def check_weights_only_source(extraction: Extraction, notes: Notes) -> None:
    """Refuses a Trainer's save that lacks optimizer state, and warns if a saved step is ignored.

    Such a save may have been cut short. Starting it at step 0 would train on its data again, and
    then write over the run's earlier saves.
    """
    source = extraction.storage
    save_name = parse_save_name(source.roots[0].name)
    is_named_as_a_save = save_name is not None and save_name.series == TRAINER_SERIES
    is_from_a_trainer = load_libraries()[extraction.job.library.value].trainer
    is_converted = extraction.manifest is not None
    if is_named_as_a_save and is_from_a_trainer and not is_converted:
        raise InputError(
            f"{source}: this save has no optimizer state, so it may be unfinished\n"
            f"Resume from an earlier one. {START_AT_ZERO}"
        )
    if extraction.model.step and not is_converted:
        notes.add_notice(
            f"warning: {source} is from step {extraction.model.step}, but has no optimizer state, "
            "so training starts at step 0"
        )


def find_step(extraction: Extraction, notes: Notes) -> int:
    """Returns the number of steps that the checkpoint's job had taken."""
    model = extraction.model
    if model.step is not None and model.step >= 0:
        if model.epoch:  # Only a fleet job records one, and it may count its steps in each epoch.
            notes.add_notice(
                f"warning: the checkpoint is from step {model.step} and epoch {model.epoch}, and "
                "its steps are taken to count from the start of the first epoch"
            )
        return model.step

    scheduler_state = parse_pickle(model.lr_scheduler) if model.lr_scheduler else None
    # Despite its name, `last_epoch` counts the calls of the scheduler's `step`.
    match scheduler_state:
        case {"last_epoch": int(step)} if step >= 0:
            notes.add_notice(
                f"warning: the checkpoint records no step, so its LR scheduler's {step} is taken"
            )
            return step
    raise InputError(
        f"{extraction.storage}: it has optimizer state, but records no step\n"
        f'Give a folder that also has a {TRAINER_STATE}, such as {{"global_step": 1000}}. '
        f"{START_AT_ZERO}"
    )


def read_trainer_state(extraction: Extraction, step: int, state_class: Any) -> dict[str, Any]:
    """Returns the fields for this job's TrainerState. Without a saved one, there is only the step.

    A field that only the other library, or another version, has is left out.
    """
    files = extraction.storage.files
    saved: dict[str, Any] = {}
    if TRAINER_STATE in files:
        saved = read_json(files[TRAINER_STATE])
    elif PICKLED_STATE in files:
        saved = _read_pickled_state(files[PICKLED_STATE])
    known_names = {field.name for field in dataclasses.fields(state_class)}
    state = {name: value for name, value in saved.items() if name in known_names}
    return state | {"global_step": step}


def _read_pickled_state(path: Location) -> dict[str, Any]:
    pickled = read_pickle(path)
    if not isinstance(pickled, Instance) or not isinstance(pickled.state, dict):
        raise InputError(f"{path}: expected a TrainerState, found {type(pickled).__name__}")
    with Reader() as reader:
        fields: dict[str, Any] = _make_plain(pickled.state, reader)
    return fields


def _make_plain(value: Any, reader: Reader) -> Any:
    """Turns the pickle reader's stand-ins for arrays and scalars into lists and numbers."""
    if isinstance(value, dict):
        return {key: _make_plain(item, reader) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_make_plain(item, reader) for item in value]
    if isinstance(value, Tensor):
        return reader.read_values(value).tolist()
    if isinstance(value, Scalar):
        return value.value
    return value


def supply_scheduler_state(
    extraction: Extraction, scheduler: Any, step: int, notes: Notes
) -> Extraction:
    """If the checkpoint has no LR scheduler, adds this job's scheduler, advanced to `step`."""
    model = extraction.model
    if model.optimizer is None or model.lr_scheduler is not None or scheduler is None:
        return extraction
    notes.add_notice(
        f"warning: the checkpoint has no LR scheduler, so this job's goes on from step {step}"
    )
    advanced = copy.deepcopy(scheduler)
    # Some schedulers work out each rate from the one before, so no step can be left out.
    for _ in range(step - advanced.last_epoch):
        advanced.step()
    extras = model.optimizer.extras | {LR_SCHEDULER: dump_pickle(advanced.state_dict())}
    model = replace(model, optimizer=replace(model.optimizer, extras=extras))
    return dataclasses.replace(extraction, model=model)


def load_scaler(trainer: Any, extraction: Extraction, notes: Notes) -> None:
    """Restores the loss scaler of a float16 job."""
    if not trainer.do_grad_scaling:
        return
    path = extraction.storage.files.get(_SCALER)
    state = None
    if path is not None:
        with Reader() as reader:
            state = _make_plain(read_pickle(path), reader)
    if not state:  # A scaler that is turned off saves an empty state.
        notes.add_loss("the checkpoint has no loss scaler, so the scale starts at scale_loss")
        return
    try:
        state["scale"] = np.array(state["scale"], "float32")
        trainer.scaler.load_state_dict(state)
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"{path}: expected the state of a loss scaler\n"
            "Without this file, the scale starts at scale_loss."
        ) from None
