"""This module lists the types of tensors' elements, and what each file format calls them."""

from typing import NamedTuple


class DType(NamedTuple):
    """A DType describes one type of element."""

    size: int
    """`size` is the number of bytes in an element."""
    pickled: str
    """`pickled` is NumPy's code for the type that paddle.save writes it as."""
    safetensors: str
    """`safetensors` is its tag in a safetensors header, or empty if that format lacks the type."""


FLOAT4_PAIR = "float4_e2m1fn_x2"
"""An element of this type is a byte that holds two 4-bit values, as in PyTorch.

A tensor's shape counts these bytes, whereas a safetensors header counts the values.
"""

# NumPy has no bfloat16 or float8, so Paddle pickles them as integers of the same size.
DTYPES = {
    "float64": DType(8, "f8", "F64"),
    "float32": DType(4, "f4", "F32"),
    "float16": DType(2, "f2", "F16"),
    "bfloat16": DType(2, "u2", "BF16"),
    "float8_e4m3fn": DType(1, "i1", "F8_E4M3"),
    "float8_e5m2": DType(1, "i1", "F8_E5M2"),
    "float8_e4m3fnuz": DType(1, "i1", "F8_E4M3FNUZ"),
    "float8_e5m2fnuz": DType(1, "i1", "F8_E5M2FNUZ"),
    "float8_e8m0fnu": DType(1, "i1", "F8_E8M0"),
    FLOAT4_PAIR: DType(1, "i1", "F4"),
    "int64": DType(8, "i8", "I64"),
    "int32": DType(4, "i4", "I32"),
    "int16": DType(2, "i2", "I16"),
    "int8": DType(1, "i1", "I8"),
    "uint64": DType(8, "u8", "U64"),
    "uint32": DType(4, "u4", "U32"),
    "uint8": DType(1, "u1", "U8"),
    "bool": DType(1, "b1", "BOOL"),
    "complex64": DType(8, "c8", "C64"),
    "complex128": DType(16, "c16", ""),
}
ITEM_SIZE = {name: dtype.size for name, dtype in DTYPES.items()}

FROM_PICKLE = {dtype.pickled: name for name, dtype in DTYPES.items()}
# Several types share this code, and a pickle does not say which of them it means.
FROM_PICKLE["i1"] = "int8"

FROM_SAFETENSORS = {dtype.safetensors: name for name, dtype in DTYPES.items() if dtype.safetensors}
# Paddle hands bfloat16 to NumPy as uint16, and some of its libraries save it under that tag.
FROM_SAFETENSORS["U16"] = "bfloat16"

HALF = ("float16", "bfloat16")
FLOATS = (*HALF, "float32", "float64")
TINY_FLOATS = tuple(name for name, dtype in DTYPES.items() if "float" in name and dtype.size == 1)
"""The tiny floats are the 8-bit and 4-bit types, which FLOATS leaves out."""
QUANTISED = ("int8", "uint8", *TINY_FLOATS)
