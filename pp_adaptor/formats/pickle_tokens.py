"""Cuts a stretch of a pickle into tokens, each an opcode with its argument."""

import pickle as op
import re

WINDOW = 4096


def _any_of(*codes: bytes) -> bytes:
    return b"[" + re.escape(b"".join(codes)) + b"]"


def _counted(code: bytes, most: int) -> bytes:
    """An opcode whose argument is a byte that counts the bytes after it."""
    return code + b"(?:" + b"|".join(rb"\x%02x.{%d}" % (n, n) for n in range(most + 1)) + b")"


_BARE = _any_of(
    *(op.STOP, op.MARK, op.POP, op.NONE, op.NEWTRUE, op.NEWFALSE, op.MEMOIZE),
    *(op.EMPTY_TUPLE, op.TUPLE1, op.TUPLE2, op.TUPLE3, op.TUPLE),
    *(op.EMPTY_LIST, op.APPEND, op.APPENDS, op.EMPTY_DICT, op.SETITEM, op.SETITEMS),
    *(op.EMPTY_SET, op.ADDITEMS, op.STACK_GLOBAL, op.REDUCE, op.NEWOBJ, op.BUILD),
)
_WITH_WIDTH = {
    1: _any_of(op.PROTO, op.BININT1, op.BINPUT, op.BINGET),
    2: op.BININT2,
    4: _any_of(op.BININT, op.LONG_BINPUT, op.LONG_BINGET),
    8: _any_of(op.BINFLOAT, op.FRAME),
}
_TOKEN = b"|".join(
    [
        _BARE,
        *(codes + b".{%d}" % width for width, codes in _WITH_WIDTH.items()),
        _counted(op.SHORT_BINUNICODE, 100),
        _counted(op.SHORT_BINBYTES, 8),
        op.GLOBAL + rb"[^\n]{0,255}\n[^\n]{0,255}\n",
    ]
)
# The last branch takes all that is left where no token starts, or where the window cuts one short.
_TOKENS = re.compile(b"(" + _TOKEN + b")|.+", re.DOTALL)
STARTS_A_TOKEN = re.compile(b"|".join([_BARE, *_WITH_WIDTH.values(), op.GLOBAL]))


def tokens_of(window: bytes) -> list[bytes]:
    """Up to the first long argument, unknown opcode or token that is cut short."""
    tokens: list[bytes] = _TOKENS.findall(window)
    return tokens if tokens and tokens[-1] else tokens[:-1]
