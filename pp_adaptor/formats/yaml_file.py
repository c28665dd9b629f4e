"""Reads a YAML file into a schema. Every error names its line."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import json
import re
import types
import typing
import unicodedata
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml

from ..errors import InputError, Problems
from ..paths import read_small_file

T = TypeVar("T")
_COMMENT_OR_QUOTED = re.compile(r"""(^|(?<= ))#.*|"[^"]*"|'[^']*'""")
_SPACES = "[\u00a0\u2000-\u200b\u202f\u3000]"
_ODD_SPACE = re.compile(rf"(^|[ :,\-\[{{]){_SPACES}|{_SPACES}($|[ :,\]}}#])")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_yaml(path: Path, schema: type[T], *, other_keys: bool = False) -> T:
    """`other_keys` lets through the keys that the schema lacks, in files of other programs."""
    problems = Problems()
    root = _compose(path)
    try:
        plain = _Walk(path, problems, other_keys).plain(root, schema)
    except RecursionError:
        raise InputError(f"{path}: an anchor refers to itself") from None
    problems.raise_any()
    try:
        return msgspec.convert(plain, schema, strict=False)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$")
        node, key = _node_at(root, place)
        found = f" ({node.value})" if isinstance(node, yaml.ScalarNode) else ""
        raise InputError(f"{_line(path, node)}: {key}{cause}{found}") from None


def _refuse_odd_spaces(path: Path, data: bytes) -> None:
    """Text that was pasted from a web page has them, and to YAML they are letters."""
    for number, line in enumerate(data.decode(errors="ignore").splitlines(), 1):
        if found := _ODD_SPACE.search(_COMMENT_OR_QUOTED.sub("x", line)):
            kind = unicodedata.name(found[0].strip(" :,-[{}]#")[0]).lower()
            raise InputError(
                f"{path}, line {number}: it has a {kind}\nReplace it with an ordinary space."
            )


def _compose(path: Path) -> yaml.Node:
    data = read_small_file(path)
    _refuse_odd_spaces(path, data)
    try:
        root: yaml.Node | None = yaml.compose(data, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        has_tab = b"\t" in b"".join(data.splitlines()[line : line + 1])
        advice = "\nYAML is indented with spaces, and this line has a tab." if has_tab else ""
        raise InputError(f"{path}, line {line + 1}: {error.problem}{advice}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not UTF-8 text ({str(error).splitlines()[0]})") from None
    if root is None:
        raise InputError(f"{path}: the file is empty")
    return root


def _line(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _node_at(node: yaml.Node, place: str) -> tuple[yaml.Node, str]:
    """Follows a path such as .jobs[2].dst_pp as far as it leads."""
    label = ""
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", place.partition("[...]")[0]):
        if index and isinstance(node, yaml.SequenceNode):
            node = node.value[int(index)]
        elif isinstance(node, yaml.MappingNode):
            node, label = {k.value: v for k, v in node.value}.get(key, node), f"{key}: "
    return node, label


@cache
def _fields(schema: Any) -> dict[str, Any] | None:
    if dataclasses.is_dataclass(schema) or typing.is_typeddict(schema):
        return typing.get_type_hints(schema)
    return None


def _without_none(schema: Any) -> Any:
    if typing.get_origin(schema) in (typing.Union, types.UnionType):
        return typing.get_args(schema)[0]
    return schema


@dataclasses.dataclass
class _Walk:
    path: Path
    problems: Problems
    other_keys: bool

    def plain(self, node: yaml.Node, schema: Any) -> Any:
        """Scalars stay text, for the schema to type: `010` and `no` may well be names."""
        schema = _without_none(schema)
        is_list = typing.get_origin(schema) in (list, tuple)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, schema)
        if isinstance(node, yaml.SequenceNode):
            items = [
                self.plain(n, typing.get_args(schema)[0] if is_list else Any) for n in node.value
            ]
            return ",".join(map(str, items)) if schema is str else items
        if node.tag.endswith(":null"):
            return None
        if schema is Any:
            with contextlib.suppress(ValueError):  # YAML 1.1 would take 1e-5 for text
                return json.loads(node.value)
        if schema is bool:
            return yaml.SafeLoader.bool_values.get(node.value.lower(), node.value)
        if typing.get_origin(schema) is typing.Literal:
            choices = {str(choice).lower(): choice for choice in typing.get_args(schema)}
            if node.value.lower() not in choices:
                listed = ", ".join(map(str, choices.values()))
                self.problems.add(f"{_line(self.path, node)}: {node.value} is none of {listed}")
            return choices.get(node.value.lower())
        return [node.value] if is_list else node.value

    def _mapping(self, node: yaml.MappingNode, schema: Any) -> dict[str, Any]:
        fields, table, merged = _fields(schema), {}, {}
        for key_node, value_node in node.value:
            key, place = str(key_node.value), _line(self.path, key_node)
            if key_node.tag.endswith(":merge") and isinstance(value_node, yaml.MappingNode):
                merged.update(self._mapping(value_node, schema))
                continue
            if fields is not None:
                key = key.lower().replace("-", "_")
            if key in table:
                self.problems.add(f"{place}: {key} is given twice")
            elif fields is None:
                table[key] = self.plain(value_node, (typing.get_args(schema) or [Any])[-1])
            elif key in fields:
                table[key] = self.plain(value_node, fields[key])
            elif not self.other_keys:
                close = difflib.get_close_matches(key, fields, n=1)
                advice = f"Did you mean {close[0]}?" if close else f"Use {', '.join(fields)}."
                self.problems.add(f"{place}: unknown key {key}\n{advice}")
        return {k: v for k, v in (merged | table).items() if v is not None or fields is None}


def item_lines(path: Path, key: str) -> list[int]:
    """The line on which each item of a top-level list starts."""
    items = next(value for name, value in _compose(path).value if name.value.lower() == key)
    nodes = items.value if isinstance(items, yaml.SequenceNode) else [items]
    return [node.start_mark.line + 1 for node in nodes]
