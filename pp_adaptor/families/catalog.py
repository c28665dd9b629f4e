"""This module finds and loads families and libraries.

A *family* describes an architecture, and a *library* a model library such as PaddleNLP. Both are
YAML files, and the shipped ones lie beside this module. A user may also pass a family file's path.
A family may *extend* another. It lists the libraries that implement it, each with its *build*:
what that library does differently, such as renaming keys or fusing weights.
"""

from __future__ import annotations

from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError, list_alternatives
from ..formats.yaml_file import read_yaml
from ..model.job import Job
from ..model.model import Model
from ..paths import AnyPath, expand_path
from .composing import apply_build, extend_family, overlay_fields
from .family import Family
from .library_schema import Library
from .schema import RENAMED_FIELDS, Build, FamilyFile

FAMILY_FOLDER = Path(__file__).parent
_LIBRARY_FOLDER = FAMILY_FOLDER / "libraries"

PLAIN_PADDLE = "paddle"
"""This library stands for a model that its authors have built from Paddle's own layers."""
DEFAULT_TRAINER_LIBRARY = "paddlenlp"
"""A checkpoint that a Trainer saved is taken to be of this library, unless it shows another."""
TRANSFORMERS = "transformers"


class _FileVersion(NamedTuple):
    """This is the cache key for a file, so that an edited file is read again."""

    path: Path
    modified_ns: int


@cache
def _list_yaml_files(folder: Path) -> dict[str, Path]:
    """Returns a folder's YAML files by their names, without the suffix."""
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


@cache
def load_libraries() -> dict[str, Library]:
    """Returns every library by its name, merged with the library that it extends."""
    libraries_as_written = {
        name: read_yaml(path, Library, renamed_fields=RENAMED_FIELDS)
        for name, path in _list_yaml_files(_LIBRARY_FOLDER).items()
    }
    all_libraries = {}
    for name, library in libraries_as_written.items():
        if library.extends:
            library = overlay_fields(libraries_as_written[library.extends], library)
        all_libraries[name] = library
    return all_libraries


def list_paddle_libraries() -> list[str]:
    """Returns the names of the libraries that build on Paddle, without reading their files."""
    return sorted(_list_yaml_files(_LIBRARY_FOLDER).keys() - {TRANSFORMERS})


def list_shipped_names() -> list[str]:
    """Returns the names of the families that come with the package."""
    return list(_list_yaml_files(FAMILY_FOLDER))


def load_shipped_families() -> list[Family]:
    return [load_family(name) for name in list_shipped_names()]


def load_family(name: AnyPath, library: str = "") -> Family:
    """Returns the family of this name or path, as a library builds it.

    The first library that the family lists is the default. Its build is also used for a library
    that the family does not list.
    """
    path = _locate_family_file(str(name), relative_to=Path())
    is_shipped = path.parent == FAMILY_FOLDER
    lineage = _list_shipped_lineage(path) if is_shipped else _list_lineage(path)
    return _compose_family(lineage, library)


def load_family_by_library(name: str) -> dict[str, Family]:
    """Maps each library that the family lists to the family as that library builds it."""
    library_names = load_family(name).file.libraries
    return {library: load_family(name, library) for library in library_names}


def load_job_family(model: Model, job: Job) -> Family | None:
    """Returns the model's family as the job's library builds it, or None if it has no family."""
    if not model.family.value:  # This is the family's name or path, if one is known.
        return None
    return load_family(model.family.value, job.library.value)


def has_library_with_trainer(model: Model, job: Job) -> bool:
    """Returns whether the job's library, or any library of the model's family, has a Trainer."""
    library_names = [job.library.value]
    if model.family.value:
        library_names += load_family(model.family.value).file.libraries
    return any(load_libraries()[name].trainer for name in library_names)


def is_translatable(model: Model) -> bool:
    """Returns whether the model's family says how to convert it to and from transformers."""
    if not model.family.value:
        return False
    return load_family(model.family.value).file.huggingface is not None


def find_fusions_unknown_to_transformers(model: Model) -> set[str]:
    """Returns the sublayers that are fused in the model, but not in transformers' class for it.

    PaddleFormers' own export leaves some sublayers fused, and transformers cannot load those.
    """
    if not model.family.value:
        return set()
    family = load_family(model.family.value)
    if family.file.huggingface is None:
        return set()
    fused_in_model = family.find_fused_sublayers(model.full_keys())
    fused_in_transformers = family.file.huggingface.fused.keys()
    return fused_in_model - fused_in_transformers


def _locate_family_file(name: str, relative_to: Path) -> Path:
    """Returns the file of a shipped family, or else treats the name as a path."""
    # Case and punctuation do not count, so that ERNIE-4.5 finds ernie4_5.
    bare_name = "".join(filter(str.isalnum, name.lower()))
    for shipped_name, path in _list_yaml_files(FAMILY_FOLDER).items():
        if shipped_name.replace("_", "") == bare_name:
            return path
    path = relative_to / expand_path(name)
    if not path.is_file():
        choices = list_alternatives(list_shipped_names())
        raise InputError(f"{name} is neither a family nor a file\nThe families: {choices}.")
    return path.resolve()


def _list_lineage(path: Path) -> tuple[_FileVersion, ...]:
    """Returns the files that a family file extends, from the most basic one, and then itself."""
    lineage: list[_FileVersion] = []
    while True:
        version = _FileVersion(path, path.stat().st_mtime_ns)
        if version in lineage:
            raise InputError(f"{path}: the family extends itself")
        lineage.insert(0, version)
        base_name = _read_family_file(version).extends
        if not base_name:
            return tuple(lineage)
        path = _locate_family_file(base_name, relative_to=path.parent)


@cache
def _list_shipped_lineage(path: Path) -> tuple[_FileVersion, ...]:
    """Looks only once, since shipped files are not edited while pp-adapt runs."""
    return _list_lineage(path)


@lru_cache
def _read_family_file(version: _FileVersion) -> FamilyFile:
    file = read_yaml(version.path, FamilyFile, renamed_fields=RENAMED_FIELDS)
    unknown_libraries = file.libraries.keys() - load_libraries().keys()
    if unknown_libraries:
        raise InputError(
            f"{version.path}: {min(unknown_libraries)} is no library\n"
            f"Choose {list_alternatives(load_libraries())}."
        )
    return file


@lru_cache(maxsize=512)
def _compose_family(lineage: tuple[_FileVersion, ...], library_name: str) -> Family:
    """Merges each file of a lineage into the one before it, and applies the library's build."""
    file = FamilyFile(name="")
    build = Build()
    is_build_pending = False
    for version in lineage:
        extension = _read_family_file(version)
        # A build may rename keys, such as `model.norm` to `llama.norm`. A file that lists libraries
        # uses the keys from before the renaming, so the build is applied after merging it. A file
        # that lists none uses the renamed keys, so its base's build is applied before merging it.
        if is_build_pending and not extension.libraries:
            file, build = _apply_library_build(file, library_name)
        file = extend_family(file, extension)
        is_build_pending = bool(extension.libraries)
    if is_build_pending:
        file, build = _apply_library_build(file, library_name)

    if not library_name:
        library_name = next(iter(file.libraries), PLAIN_PADDLE)
    path = lineage[-1].path
    is_shipped = path.parent == FAMILY_FOLDER
    origin = path.stem if is_shipped else str(path)
    return Family(file, origin, load_libraries()[library_name], build)


def _apply_library_build(file: FamilyFile, library_name: str) -> tuple[FamilyFile, Build]:
    """Returns the file as a library builds it, and the merged build that was applied."""
    if library_name not in file.libraries:
        library_name = next(iter(file.libraries))
    library = load_libraries()[library_name]
    # The family's own entry for this library overrides the library's default build.
    build = overlay_fields(library.builds, file.libraries[library_name])
    return apply_build(file, library, build), build
