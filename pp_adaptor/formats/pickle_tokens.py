"""This module cuts a pickle into tokens. A token is a one-byte opcode together with its argument.

A checkpoint's pickle can have millions of opcodes. For speed, the reader takes a window of the file
at a time, and one regular expression cuts up the whole window in C. Opcodes whose arguments can be
long make no tokens: pickle_long_opcodes.py reads those from the file.

A *phrase* is a run of tokens that only push constants, such as the fields of a record or the shape
and type of an array. A checkpoint has the same few phrases again and again, so the reader takes
each as a whole.
"""

import pickle
import re

WINDOW_BYTES = 4096

# Longer strings make no tokens, because each allowed length adds a branch to the expression.
_MAX_TEXT_IN_TOKEN = 100
_MAX_BYTES_IN_TOKEN = 8
# Longer text is usually a key. That occurs in few places, and would make its phrase as rare.
_MAX_TEXT_IN_PHRASE = 16
_MAX_CONSTANTS_IN_PHRASE = 16

_OPCODES_WITHOUT_ARGUMENT = [
    pickle.STOP,
    pickle.MARK,
    pickle.POP,
    pickle.NONE,
    pickle.NEWTRUE,
    pickle.NEWFALSE,
    pickle.MEMOIZE,
    pickle.EMPTY_TUPLE,
    pickle.TUPLE1,
    pickle.TUPLE2,
    pickle.TUPLE3,
    pickle.TUPLE,
    pickle.EMPTY_LIST,
    pickle.APPEND,
    pickle.APPENDS,
    pickle.EMPTY_DICT,
    pickle.SETITEM,
    pickle.SETITEMS,
    pickle.EMPTY_SET,
    pickle.ADDITEMS,
    pickle.STACK_GLOBAL,
    pickle.REDUCE,
    pickle.NEWOBJ,
    pickle.BUILD,
]
_OPCODES_BY_ARGUMENT_WIDTH = {
    1: [pickle.PROTO, pickle.BININT1, pickle.BINPUT, pickle.BINGET],
    2: [pickle.BININT2],
    4: [pickle.BININT, pickle.LONG_BINPUT, pickle.LONG_BINGET],
    8: [pickle.BINFLOAT, pickle.FRAME],
}
# The argument of GLOBAL is two lines: a module and a name in it.
_GLOBAL_PATTERN = pickle.GLOBAL + rb"[^\n]{0,255}\n[^\n]{0,255}\n"


def _build_opcode_pattern(opcodes: list[bytes]) -> bytes:
    """Returns a pattern that matches any one of these opcodes."""
    return b"[" + re.escape(b"".join(opcodes)) + b"]"


def _build_string_pattern(opcode: bytes, max_length: int) -> bytes:
    """Returns a pattern for an opcode, a byte that gives a length, and that many bytes.

    A regular expression cannot count, so there is a branch for each length.
    """
    branches = [rb"\x%02x.{%d}" % (length, length) for length in range(max_length + 1)]
    return opcode + b"(?:" + b"|".join(branches) + b")"


def _build_token_pattern() -> bytes:
    branches = [_build_opcode_pattern(_OPCODES_WITHOUT_ARGUMENT)]
    for width, opcodes in _OPCODES_BY_ARGUMENT_WIDTH.items():
        branches.append(_build_opcode_pattern(opcodes) + b".{%d}" % width)
    branches.append(_build_string_pattern(pickle.SHORT_BINUNICODE, _MAX_TEXT_IN_TOKEN))
    branches.append(_build_string_pattern(pickle.SHORT_BINBYTES, _MAX_BYTES_IN_TOKEN))
    branches.append(_GLOBAL_PATTERN)
    return b"|".join(branches)


def _build_phrase_pattern() -> bytes:
    """Returns a pattern for two or more constants, each of which may be put into the memo."""
    integer = b"(?:%b.|%b..|%b....)" % (pickle.BININT1, pickle.BININT2, pickle.BININT)
    text = _build_string_pattern(pickle.SHORT_BINUNICODE, _MAX_TEXT_IN_PHRASE)
    flag = _build_opcode_pattern([pickle.NONE, pickle.NEWTRUE, pickle.NEWFALSE, pickle.EMPTY_TUPLE])
    flat_tuple = b"%b(?:%b|%b|%b)*%b" % (re.escape(pickle.MARK), integer, flag, text, pickle.TUPLE)
    new_dtype = pickle.GLOBAL + b"numpy\ndtype\n" + flat_tuple + pickle.REDUCE
    dtype = new_dtype + flat_tuple + pickle.BUILD
    constants = [
        text,
        pickle.BINGET + b".",
        flag,
        flat_tuple,
        integer * 2 + pickle.TUPLE2,
        integer + pickle.TUPLE1,
        integer,
        dtype,
        _GLOBAL_PATTERN,
        _build_string_pattern(pickle.SHORT_BINBYTES, 1),
    ]
    constant = b"(?:%b)%b?" % (b"|".join(constants), pickle.MEMOIZE)
    return b"(?:%b){2,%d}" % (constant, _MAX_CONSTANTS_IN_PHRASE)


_TOKEN = re.compile(_build_token_pattern(), re.DOTALL)
# Where no token starts, the last branch takes the rest of the window and captures nothing.
# Without it, the search would skip ahead and find tokens in the middle of an array's bytes.
_PHRASE_OR_TOKEN_OR_REST = re.compile(
    b"(%b|%b)|.+" % (_build_phrase_pattern(), _TOKEN.pattern), re.DOTALL
)


def split_window(window: bytes) -> list[bytes]:
    """Returns the phrases and the single tokens at the start of a window.

    They end before a long argument, an unknown opcode, or a token that the window cuts short.
    """
    items: list[bytes] = _PHRASE_OR_TOKEN_OR_REST.findall(window)
    if items and items[-1] == b"":
        items.pop()
    return items


def split_phrase(phrase: bytes) -> list[bytes]:
    """Returns the tokens of a phrase. A single token gives a list of itself."""
    return _TOKEN.findall(phrase)


def needs_token_argument(opcode: bytes) -> bool:
    """Tells whether an opcode always makes a token, provided that its whole argument follows."""
    if opcode == pickle.GLOBAL:
        return True
    return any(opcode in opcodes for opcodes in _OPCODES_BY_ARGUMENT_WIDTH.values())
