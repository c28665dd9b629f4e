"""Works out where the target goes, and refuses a place where writing would harm an input.

The *target* is the converted checkpoint. It is first written in the *workspace*, a hidden folder
beside it, and then renamed into place. A *layout* is a format of checkpoint files.

--like names an existing checkpoint of the target job, whose form the target copies. An `Origin`
lists the source's files, and its `roots` are the paths that the user passed as the source.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..extract import Extraction
from ..layouts.common.layout import Layout
from ..merge.delivery import Origin, list_target_names
from ..merge.in_place.workspace import check_remote_target
from ..merge.overlap import find_overlap, refuse_overlap
from ..merge.workspace import check_workspace_path, locate_workspace
from ..model.job import Job
from ..model.request import Request
from ..paths import resolve_location, resolve_path
from ..storage.locations import Location, is_within, locate
from ..storage.urls import Url
from .options import AdaptOptions


@dataclass(frozen=True)
class Destination:
    """A destination is where the target will lie: a folder, or one file."""

    path: Location
    parts: list[Location]
    """Each part appears atomically. They are the split command's rank folders, or else `[path]`."""
    is_file: bool

    @property
    def lock_path(self) -> Location:
        """A run locks this path, and names its hidden workspace after it.

        Several nodes may each write some parts of one target, so each locks a path that is named
        for its own first and last part, such as `TARGET/rank_0-rank_3`.
        """
        if self.parts == [self.path]:
            return self.path
        return self.path / f"{self.parts[0].name}-{self.parts[-1].name}"

    def list_names(self, part: Location) -> list[str]:
        """Returns a part's name, and for a file also those of its manifest and optimizer file."""
        return list_target_names(part, self.is_file)


def choose_destination(
    options: AdaptOptions, request: Request, source: Extraction, layout: Layout, target: Job
) -> Destination:
    path = resolve_location(options.dst_path or _make_default_path(request, source, target))
    if isinstance(path, Url):
        check_remote_target(path)
    parts = [path / folder for folder in layout.list_target_folders()]
    return Destination(path, parts, is_file=request.file_name is not None)


def _make_default_path(request: Request, source: Extraction, target: Job) -> Location:
    """Returns a path beside the source, which is named after it and after what changes."""
    changes = _name_new_degrees(source.job, target)
    if target.layout != source.job.layout:
        changes.insert(0, target.layout)
    if request.average:
        changes.append("average")
    if request.merge_lora:
        changes.append("merged")
    if request.from_ema:  # The weights come from the saved exponential moving average.
        changes.append("ema")
    if request.dtype:
        changes.append(request.dtype)
    if request.weights_only and not request.average:
        changes.append("weights")
    if not changes:
        changes.append("adapted")
    root = source.storage.roots[0]  # This is the first path that the user gave as the source.
    source_name = root.stem if root.is_file() else root.name
    return root.parent / "_".join([source_name, *changes])


def _name_new_degrees(source: Job, target: Job) -> list[str]:
    """Returns a word such as `pp2` for each of the target's degrees that is worth naming.

    If the layout stays the same and its files depend on the parallel degrees, only the degrees that
    change are named. Otherwise, every degree above 1 is named.
    """
    baseline_degrees = source.degrees.as_dict()
    suits_any_degrees = target.files.has_whole_tensors  # The flex and unified layouts do.
    if target.layout != source.layout or suits_any_degrees:
        baseline_degrees = dict.fromkeys(baseline_degrees, 1)
    words = []
    for name, degree in target.degrees.as_dict().items():
        if degree != baseline_degrees[name]:
            words.append(f"{name}{degree}")
    return words


def check_destination(
    destination: Destination, input_roots: list[Location], origin: Origin, options: AdaptOptions
) -> None:
    """Refuses a target, a workspace or a --temp_dir that overlaps something that the run reads."""
    path = destination.path
    input_files = [locate(file) for file in origin.fingerprints]  # Its keys are the source's files.
    input_paths = input_roots + input_files
    # A target may be where an auxiliary input such as --like is. old_target.py then keeps that.
    for name in destination.list_names(path):
        refuse_overlap(path.with_name(name), input_paths)
    if options.like:
        _refuse_target_inside_like(path, resolve_location(options.like))
    all_inputs = [*input_paths, *options.list_auxiliary_inputs()]
    if isinstance(destination.lock_path, Path):
        check_workspace_path(destination.lock_path, all_inputs)
    else:  # The target is in a bucket.
        refuse_overlap(locate_workspace(destination.lock_path), all_inputs, "the work folder")
        if options.keep_temp and not options.temp_dir:
            raise InputError("--keep_temp needs a local folder\nPass one as --temp_dir.")
    if options.temp_dir:
        _check_temp_dir(resolve_path(options.temp_dir), path, origin)


def _refuse_target_inside_like(path: Location, like: Location) -> None:
    """Refuses a target inside the --like checkpoint. Replacing that checkpoint is allowed."""
    overlap = find_overlap(path, [like])
    if overlap and overlap.relation == "lies inside":
        raise InputError(f"the target {path} lies inside --like\nChoose a path beside it.")


def _check_temp_dir(temp_dir: Path, path: Location, origin: Origin) -> None:
    # --keep_temp keeps the intermediate files, which describe the model's layers, in this folder.
    per_layer_folder = temp_dir / f"{path.name}.layers"
    refuse_overlap(per_layer_folder, origin.roots, what="--temp_dir")
    if is_within(temp_dir, path) or is_within(temp_dir, locate_workspace(path)):
        raise InputError(f"--temp_dir {temp_dir} lies in the target\nChoose another.")
