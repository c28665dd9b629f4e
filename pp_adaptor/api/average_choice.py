"""Works out which checkpoints `average` takes, in which order, and how much each one counts.

A *run* is one training job, and a *save* is a checkpoint in its folder, such as checkpoint-500.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, islice

from ..conventions.save_names import Progress, parse_save_name
from ..errors import InputError, list_some
from ..extract import extract
from ..extract.runs import Run
from ..extract.save_choice import choose_checkpoint
from ..hints import Hints
from ..layouts.common.source import Source
from ..model.facts import Doubt
from ..model.notes import Notes
from ..paths import AnyPath, list_paths
from ..storage.locations import Location, is_same_place
from .options import AverageOptions, copy_hints

_WEIGHT_LIMIT = 1e30
"""Within this limit and its inverse, no product with a float32 leaves the range of float64."""


@dataclass(frozen=True)
class Term:
    """A term is one checkpoint of an average."""

    paths: list[Location]
    """This is the checkpoint's folder, or one folder for each disk if it is spread over several."""
    weight: float
    """The checkpoint's share of the average is this number over the sum of all terms' weights."""

    def __str__(self) -> str:
        return str(self.paths[0])


def choose_terms(options: AverageOptions, notes: Notes) -> list[Term]:
    """Returns the terms in order. The target takes its keys, config and state from the last."""
    if options.weights is not None and options.ema is not None:
        raise InputError("--weights and --ema both weigh the sources\nPass one of them.")
    if options.last is None:
        sources = _list_named_sources(list_paths(options.src_path), notes)
    else:
        sources = _list_last_saves(list_paths(options.src_path), options.last, notes)
    weights = _parse_weights(options.weights, len(sources))
    terms = [Term(paths, weight) for paths, weight in zip(sources, weights)]
    _refuse_repeats(terms)

    # A shell lists checkpoint-1000 before checkpoint-500, so the typed order cannot be trusted.
    needs_order_of_steps = options.ema is not None or options.keep_optimizer
    if needs_order_of_steps and options.last is None:
        terms = _sort_by_step(terms, options, notes)
    else:
        _mention_later_save(terms, notes)
    if options.ema is not None:
        weights = _compute_ema_weights(options.ema, len(terms))
        terms = [Term(term.paths, weight) for term, weight in zip(terms, weights)]
    return terms


def _list_named_sources(paths: list[AnyPath], notes: Notes) -> list[list[Location]]:
    if len(paths) < 2:
        raise InputError(
            f"an average needs two checkpoints or more, and has {len(paths)}\n"
            "Name them all, or name a run's folder and pass --last with a number of saves."
        )
    return [_resolve_locations(choose_checkpoint(path, notes).paths) for path in paths]


def _list_last_saves(paths: list[AnyPath], count: int, notes: Notes) -> list[list[Location]]:
    if count < 2:
        raise InputError(f"--last must be 2 or more, not {count}")
    # The folder is treated as a run even if a Trainer has also left its final model in it.
    run = Run([root for root in _resolve_locations(paths) if root.is_dir()])
    if not run.entries:
        raise InputError(
            f"--last takes a run's folder, and {list_some(paths)} holds no saves\n"
            "Name the folder above the saves, or leave out --last."
        )
    saves = list(islice(run.walk_back_finished_saves(), count))
    saves.reverse()
    if len(saves) < count:
        raise InputError(
            f"--last is {count}, but the finished saves in {run} number {len(saves)}\n"
            "Pass a lower number, or wait until the job has saved again."
        )
    names = ", ".join(save.name for save in saves)
    notes.add_choice(f"took {names}, the last {count} finished saves in {run}")
    for entry in run.entries:
        is_after_first_save = entry.progress > saves[0].progress
        if is_after_first_save and all(entry.progress != save.progress for save in saves):
            notes.add_choice(f"passed over {entry.name}: {run.find_reason_to_pass_over(entry)}")
    return [_resolve_locations(save.paths) for save in saves]


def _resolve_locations(paths: Sequence[AnyPath]) -> list[Location]:
    return Source(paths, Hints(), Notes()).roots


def _parse_weights(weights: str | Sequence[float] | None, count: int) -> list[float]:
    if weights is None:
        return [1.0] * count
    items = weights.split(",") if isinstance(weights, str) else weights
    try:
        numbers = [float(item) for item in items]
    except (TypeError, ValueError):
        raise InputError(f"--weights must be numbers such as 1,2,5, not {weights!r}") from None
    if not all(1 / _WEIGHT_LIMIT <= number <= _WEIGHT_LIMIT for number in numbers):
        raise InputError(
            f"--weights must each be from {1 / _WEIGHT_LIMIT:g} to {_WEIGHT_LIMIT:g}, "
            f"not {weights!r}\nTo give a source no weight, leave it out."
        )
    if len(numbers) != count:
        raise InputError(
            f"there are {count} sources, but --weights lists {len(numbers)}\nGive one for each."
        )
    return numbers


def _compute_ema_weights(decay: float, count: int) -> list[float]:
    """Unrolls `ema = decay * ema + (1 - decay) * source`, which starts as the first source."""
    if not 0 < decay < 1:
        raise InputError(f"--ema must be above 0 and below 1, not {decay!r}")
    weights = [1.0]
    for _ in range(count - 1):
        weights = [decay * weight for weight in weights]
        weights.append(1 - decay)
    return weights


def _refuse_repeats(terms: list[Term]) -> None:
    for first, second in combinations(terms, 2):
        if is_same_place(first.paths[0], second.paths[0]):
            raise InputError(
                f"{second} is given twice\nName it once, and let it count more with --weights."
            )


def _mention_later_save(terms: list[Term], notes: Notes) -> None:
    """Tells the user if the folders' names show that the last source is not the latest."""
    last_name = parse_save_name(terms[-1].paths[0].name)
    for term in reversed(terms):
        name = parse_save_name(term.paths[0].name)
        if name and last_name and name.progress > last_name.progress:
            notes.add_choice(
                f"the form, the config and any integer buffers are those of {terms[-1]}, "
                f"which is named last, though {term.paths[0].name} has a later step"
            )
            return


def _sort_by_step(terms: list[Term], options: AverageOptions, notes: Notes) -> list[Term]:
    progress_by_name = {}
    for term in terms:
        progress = _find_progress(term, options)
        if progress is None:
            text = f"the sources are named in the order of their steps: {term} records none"
            notes.assume(Doubt(text, "If not, name the earliest first."))
            return terms
        progress_by_name[str(term)] = progress
    sorted_terms = sorted(terms, key=lambda term: progress_by_name[str(term)])
    if sorted_terms != terms:
        names = ", ".join(term.paths[0].name for term in sorted_terms)
        notes.add_choice(f"took the sources in the order of their steps: {names}")
    return sorted_terms


def _find_progress(term: Term, options: AverageOptions) -> Progress | None:
    """Returns a checkpoint's epoch and step, from its folder's name or else from its files."""
    if save_name := parse_save_name(term.paths[0].name):
        return save_name.progress
    model = extract(term.paths, copy_hints(options), Notes(), needs_optimizer=False).model
    if model.step is None:
        return None
    return Progress(model.epoch or 0, model.step)
