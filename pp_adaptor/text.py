"""Text from outside, which may hold anything: a path, a key, or a value of a config."""

import re
import unicodedata

# Python holds the bytes of a name that is not UTF-8 as surrogates.
_CONTROL_OR_SURROGATE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_HIDDEN_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
_JOINERS = "\u200c\u200d"
"""These are part of the spelling of Persian, of Indian scripts and of emoji."""


def is_plain_text(text: str) -> bool:
    """Unlike str.isprintable, this accepts every kind of space and mark that scripts use."""
    return _CONTROL_OR_SURROGATE.search(text) is None


def is_hidden_character(character: str) -> bool:
    """Such a character cannot be seen, and may steer a terminal or reorder a line."""
    return unicodedata.category(character) in _HIDDEN_CATEGORIES and character not in _JOINERS


def escape_controls(text: str) -> str:
    """The result is one line that is safe to print."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if is_hidden_character(c) else c for c in text)


def escape_surrogates(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def escape_all_surrogates(value: object) -> object:
    """This escapes every text within lists and dicts, so that they can be written as JSON."""
    if isinstance(value, str):
        return escape_surrogates(value)
    if isinstance(value, list | tuple):
        return [escape_all_surrogates(item) for item in value]
    if isinstance(value, dict):
        return {escape_surrogates(key): escape_all_surrogates(item) for key, item in value.items()}
    return value
