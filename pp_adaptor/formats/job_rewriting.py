"""Gives the keys of a job's YAML or JSON file new values, and keeps the rest of the file as it is.

A YAML file is parsed only as far as ruamel.yaml's *nodes*. These keep the comments, the order and
the quotes, and each value keeps its original text. So `1e-5` and `yes` mean to the job what they
meant before, though versions 1.1 and 1.2 of YAML disagree on them.
"""

from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from ..errors import InputError
from ..paths import read_small_file

Value = bool | int | str
Changes = Mapping[str, Value]
"""These are new values by key. A key in a section has a path with dots, as `Global.seed` does."""

_TAG_PREFIX = "tag:yaml.org,2002:"
_QUOTES = ("'", '"')
_UNLIMITED_WIDTH = 1_000_000
# Each of these matches a line that opens a section, and the indentation of the section's first key
# or of its first item. Only comments and empty lines may stand between the two.
_SECTION_START = r"^\w[^\n#]*: *(?:#.*)?\n(?: *(?:#.*)?\n)*"
_FIRST_NESTED_KEY = re.compile(_SECTION_START + r"(?P<indent> +)\w", re.MULTILINE)
_FIRST_LIST_ITEM = re.compile(_SECTION_START + r"(?P<indent> *)- ", re.MULTILINE)
_PREAMBLE = re.compile(r"(?: *(?:[#%].*)?\n)*---(?: +(?:#.*)?)?\n")
_JSON_INDENT = re.compile(r'^[ \t]+(?=")', re.MULTILINE)


def rewrite_job_file(path: Path, changes: Changes) -> bytes:
    """Returns the file's bytes with these changes. A missing key is added to its section."""
    data = read_small_file(path)
    # JSON and YAML allow the same encodings, and mark them in the same ways.
    encoding = json.detect_encoding(data)
    text = codecs.decode(data, encoding)
    line_end = "\r\n" if "\r\n" in text else "\n"
    text = text.replace("\r\n", "\n")
    if path.suffix.lower() == ".json":
        new_text = _rewrite_json(text, changes)
    else:
        new_text = _rewrite_yaml(path, text, changes)
    return new_text.replace("\n", line_end).encode(encoding)


def _apply_to_values(values: dict[str, Any], changes: Changes) -> dict[str, Any]:
    """Returns the values with the changes. We copy sections, since YAML aliases may share them."""
    new_values = dict(values)
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        if rest:
            new_values[name] = _apply_to_values(new_values.get(name) or {}, {rest: value})
        else:
            new_values[name] = value
    return new_values


def _rewrite_json(text: str, changes: Changes) -> str:
    values = _apply_to_values(json.loads(text), changes)
    first_indent = _JSON_INDENT.search(text)
    indent = first_indent[0] if first_indent else None
    ending = "\n" if text.endswith("\n") else ""
    return json.dumps(values, indent=indent, ensure_ascii=text.isascii()) + ending


def _rewrite_yaml(path: Path, text: str, changes: Changes) -> str:
    remedy = "Leave out --write_job, and copy the plan's settings into the file."
    # ruamel.yaml would drop the comments before a `---`, so it is given only what follows that.
    preamble_match = _PREAMBLE.match(text)
    preamble = preamble_match[0] if preamble_match else ""
    output = io.StringIO()
    output.write(preamble)
    try:
        round_trip = _make_round_trip(text)
        root = round_trip.compose(text.removeprefix(preamble))
        for key, value in changes.items():
            _set_value(root, key, value)
        round_trip.serialize(root, output)
        # The libraries read job files with PyYAML, so we check the result with PyYAML too.
        expected_values = _apply_to_values(yaml.safe_load(text), changes)
        new_values = yaml.safe_load(output.getvalue())
    except (YAMLError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: it cannot be rewritten: {cause}\n{remedy}") from None
    if new_values != expected_values:
        raise InputError(f"{path}: rewriting it would change other settings as well\n{remedy}")
    return output.getvalue()


def _make_round_trip(text: str) -> YAML:
    """Returns a reader and writer that indents as this text does, and folds no line."""
    round_trip = YAML()
    round_trip.width = _UNLIMITED_WIDTH
    if nested_key := _FIRST_NESTED_KEY.search(text):
        round_trip.indent(mapping=len(nested_key["indent"]))
    list_item = _FIRST_LIST_ITEM.search(text)
    dash_offset = len(list_item["indent"]) if list_item else 2
    round_trip.indent(sequence=dash_offset + len("- "), offset=dash_offset)
    return round_trip


def _set_value(section: MappingNode, key: str, value: Value) -> None:
    name, _, rest = key.partition(".")
    places = [place for place, (key_node, _) in enumerate(section.value) if key_node.value == name]
    if not places:
        places = [len(section.value)]
        section.value.append((_make_scalar(name), ScalarNode(_TAG_PREFIX + "null", "")))
    place = places[-1]  # If a key is repeated, its last occurrence counts.
    key_node, old_node = section.value[place]

    new_node: Node
    if not rest:
        new_node = _make_scalar(value, old_node)
    elif isinstance(old_node, MappingNode):
        new_node = old_node
        _set_value(old_node, rest, value)
    else:
        new_node = MappingNode(_TAG_PREFIX + "map", [], flow_style=False)
        _set_value(new_node, rest, value)
    section.value[place] = (key_node, new_node)


def _make_scalar(value: Value, old_node: Node | None = None) -> ScalarNode:
    """Returns a node for the value, with the comment, quotes and capitalisation of the old node."""
    comment = old_node.comment if old_node else None
    old_text = old_node.value if isinstance(old_node, ScalarNode) else ""
    if isinstance(value, bool):
        word = str(value) if old_text in ("True", "False") else str(value).lower()
        return ScalarNode(_TAG_PREFIX + "bool", word, comment=comment)
    if isinstance(value, int):
        return ScalarNode(_TAG_PREFIX + "int", str(value), comment=comment)
    style = None
    if isinstance(old_node, ScalarNode) and old_node.style in _QUOTES:
        style = old_node.style
    elif not value:
        style = '"'
    return ScalarNode(_TAG_PREFIX + "str", value, style=style, comment=comment)
