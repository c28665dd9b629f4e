"""Copies a conversion's options into the record that its manifest keeps of them."""

from __future__ import annotations

from typing import Any

import msgspec

from ..formats.request import Request
from .options import AdaptOptions


def record_request(options: AdaptOptions) -> Request:
    values: dict[str, Any] = {}
    for field in msgspec.structs.fields(Request):
        value = getattr(options, field.name)
        if value is None:
            continue
        if field.type is bool:
            values[field.name] = bool(value)
        elif field.type == int | None:
            values[field.name] = int(value)
        else:
            values[field.name] = str(value)
    return Request(**values)
