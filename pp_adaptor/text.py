"""Checks and escapes text from outside, such as a path, a key or a value of a config.

Such text may hold anything. Control characters could steer the user's terminal. Surrogates cannot
be written as UTF-8: they come from JSON escapes, and from file names that are not UTF-8.
"""

import re
import unicodedata

_CONTROL_OR_SURROGATE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_HIDDEN_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")
"""These are Unicode's controls, formatting marks, surrogates, and line and paragraph separators."""
_JOINERS = "\u200c\u200d"
"""These two formatting marks are needed to write Persian, the Indian scripts and emoji."""


def is_plain_text(text: str) -> bool:
    """Returns whether the text is free of control characters and surrogates.

    Unlike str.isprintable, it accepts every kind of space and mark that scripts use.
    """
    return _CONTROL_OR_SURROGATE.search(text) is None


def is_hidden_character(character: str) -> bool:
    """Returns whether a character cannot be seen, and may steer a terminal or reorder a line."""
    return unicodedata.category(character) in _HIDDEN_CATEGORIES and character not in _JOINERS


def escape_controls(text: str) -> str:
    """Returns the text as one line that is safe to print, with its hidden characters escaped."""
    if text.isprintable():
        return text
    return "".join(_escape_if_hidden(character) for character in text)


def _escape_if_hidden(character: str) -> str:
    if is_hidden_character(character):
        return ascii(character).strip("'")
    return character


def escape_surrogates(text: str) -> str:
    """Returns the text with each surrogate as a backslash escape, so that UTF-8 can hold it."""
    return text.encode(errors="backslashreplace").decode()


def escape_all_surrogates(value: object) -> object:
    """Escapes the surrogates of every text within lists and dicts, so that JSON can hold them."""
    if isinstance(value, str):
        return escape_surrogates(value)
    if isinstance(value, list | tuple):
        return [escape_all_surrogates(item) for item in value]
    if isinstance(value, dict):
        return {escape_surrogates(key): escape_all_surrogates(item) for key, item in value.items()}
    return value
