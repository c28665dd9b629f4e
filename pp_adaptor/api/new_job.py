"""Writes the file of --write_job: the old job's file, with the settings of the chosen plan.

The new file is read back before it gets its name, and must give the plan's degrees, global batch,
sharding and pipeline settings.
"""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from ..arguments.files import read_arguments
from ..arguments.rules import settle_world_size
from ..arguments.spellings import get_spelling
from ..errors import InputError, refusing_unreadable_files
from ..extract import Extraction
from ..formats.json_file import read_json
from ..formats.yaml_file import read_plain_yaml
from ..merge.durable import write_durably
from ..merge.failures import translate_os_errors
from ..model.arguments import JobArguments
from ..paths import expand_path, resolve_path
from ..planning.job_settings import Settings
from ..storage.locations import is_within
from .options import PlanOptions


def check_new_job_path(options: PlanOptions, source: Extraction) -> None:
    """Refuses a --write_job that would harm an input, or that its library would misread."""
    old_file = resolve_path(options.job or "")
    new_file = resolve_path(options.write_job or "")
    if _is_json(old_file) != _is_json(new_file):
        kind = "JSON" if _is_json(old_file) else "YAML"
        raise InputError(
            f"--write_job {new_file}: {old_file.name} is {kind}, and so will the new file be\n"
            f"Give it a name that ends in {old_file.suffix or '.yaml'}."
        )
    if not new_file.parent.is_dir():
        raise InputError(f"--write_job {new_file}: there is no folder {new_file.parent}")
    if new_file.is_dir():
        raise InputError(f"--write_job {new_file} is a folder\nName a file.")
    if any(is_within(new_file, root) for root in source.storage.roots):
        raise InputError(f"--write_job {new_file} lies in the checkpoint\nChoose a path beside it.")
    base_key = get_spelling(read_arguments(old_file).library).base_file_key
    for file in _list_files_of_job(old_file, base_key):
        if new_file.exists() and new_file.samefile(file):
            raise InputError(
                f"--write_job {new_file} is a file of the old job, which is never changed\n"
                "Choose another name."
            )


def write_new_job(
    options: PlanOptions, old_file: Path, settings: Settings, plan: JobArguments
) -> Path:
    """Writes the new job's file, whole or not at all, and returns its path."""
    # Importing ruamel.yaml takes time that no other command should spend.
    from ..formats.job_rewriting import rewrite_job_file

    new_file = resolve_path(options.write_job or "")
    with refusing_unreadable_files():
        base_key = get_spelling(plan.library).base_file_key
        data = rewrite_job_file(
            old_file, settings | _repoint_base_setting(old_file, new_file, base_key)
        )
        if new_file.exists() and not options.overwrite:
            if new_file.is_file() and new_file.read_bytes() == data:
                return new_file
            raise InputError(
                f"--write_job {new_file} exists, and holds something else\n"
                "Choose another name, or pass --overwrite."
            )

    # The draft lies beside the new file, so that it finds the same base file.
    with translate_os_errors(new_file):
        descriptor, name = tempfile.mkstemp(new_file.suffix, ".pp-adapt-", new_file.parent)
        os.close(descriptor)
        draft = Path(name)
        try:
            write_durably(draft, data)
            # A job's file may hold a token, so the copy is no more public than the original.
            draft.chmod(old_file.stat().st_mode & 0o777 | 0o600)
            _check_draft(draft, old_file, plan)
            draft.replace(new_file)
        finally:
            draft.unlink(missing_ok=True)
    return new_file


def _is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def _read_base_path(file: Path, base_key: str) -> Path | None:
    """Returns the path of the base file, which supplies the keys that this file leaves out."""
    contents = read_json(file) if _is_json(file) else read_plain_yaml(file)
    if not base_key or not isinstance(contents, dict) or base_key not in contents:
        return None
    return expand_path(str(contents[base_key]))


def _list_files_of_job(file: Path, base_key: str) -> list[Path]:
    """Returns the job's file and its base files. Reading the job has refused any cycle."""
    files = [file]
    while base_path := _read_base_path(files[-1], base_key):
        files.append(files[-1].parent / base_path)
    return files


def _repoint_base_setting(old_file: Path, new_file: Path, base_key: str) -> Settings:
    """Returns the setting with which the new file names the same base file as the old one."""
    base_path = _read_base_path(old_file, base_key)
    old_folder = old_file.parent.resolve()
    if base_path is None or base_path.is_absolute() or old_folder == new_file.parent:
        return {}
    base_file = resolve_path(old_folder / base_path)
    return {base_key: os.path.relpath(base_file, new_file.parent)}


def _check_draft(draft: Path, old_file: Path, plan: JobArguments) -> None:
    """Refuses a draft that does not give the plan, as when one of its keys overrules another."""
    remedy = "Leave out --write_job, and change the file by hand."
    try:
        written = settle_world_size(read_arguments(draft, plan.library), plan.world_size)
    except InputError as error:
        cause = error.problems[0].splitlines()[0].removeprefix(f"{draft}: ")
        raise InputError(f"{old_file}: with the plan's settings, {cause}\n{remedy}") from None
    if _describe_job(written) != _describe_job(plan):
        raise InputError(
            f"{old_file}: with the plan's settings it gives {_describe_job(written)}, "
            f"and not {_describe_job(plan)}\n{remedy}"
        )


def _describe_job(arguments: JobArguments) -> str:
    words = [str(arguments.degrees), f"global_batch_size={arguments.global_batch_size}"]
    if arguments.degrees.sharding > 1:
        words.append(f"sharded as {arguments.sharding_kind}")
    words += sorted(f"{key}={value}" for key, value in arguments.pipe_settings.items())
    return " ".join(words)
