"""Predicts a parameter's tensors after a dtype cast, so that the target can be verified.

A job that trains in half precision keeps a float32 master weight beside each weight, and keeps some
weights, such as norms and MoE routers, only in float32. A cast starts from the master weight where
there is one, and may skip those float32 weights unless --cast_all was given.

A `Copy` is one pipeline stage's copy of a parameter. A role says which of its tensors is meant: the
weight, the master weight, the moving average, or an optimizer's slot, such as a moment. A family
describes an architecture, with a rule for each kind of weight.
"""

from __future__ import annotations

from ..families.family import Family
from ..model.dtypes import HALF, QUANTISED
from ..model.model import MASTER, WEIGHT
from . import views
from .copies import Copy, is_weight
from .expectations import Expectations
from .findings import Findings
from .sides import Side
from .views import View

Roles = dict[str, list[View]]
"""These are a parameter's tensors by their roles, each with one view for each rank."""
_CASTABLE = (*HALF, "float32", "float64")


class CastRules:
    """These rules apply the cast in `expected` to the parameters of the `source` checkpoint."""

    def __init__(self, source: Side, target_family: Family | None, expected: Expectations) -> None:
        self._source = source
        self._target_family = target_family
        self._expected = expected
        self._half_types = {copy.dtype for copy in source.copies if copy.dtype in HALF}
        self._has_half_weights = bool(self._half_types)
        self._quantised_modules = {
            _get_module_key(copy.key) for copy in source.copies if copy.dtype in QUANTISED
        }

    def predict_roles(self, source: Copy, target: Copy, findings: Findings) -> Roles:
        """Returns the tensors that the target's copy should have, in the types it should have.

        A change that is not a fault, such as rounding, is noted with `findings.accept`.
        """
        roles = dict(source.roles)
        if self._is_widened_router(source, target):
            findings.accept("routers are widened to float32, which changes no value")
            return {role: _cast_parts(parts, "float32") for role, parts in roles.items()}
        if half_type := self._find_narrowed_type(source, target):
            findings.accept(f"lossy: weights that the library trains in {half_type} are rounded")
            return {role: _cast_parts(parts, half_type) for role, parts in roles.items()}
        dtype = self._expected.dtype
        if dtype is None or WEIGHT not in roles or self._is_exempt_from_cast(source, target):
            return roles

        exact_parts = roles.get(MASTER, roles[WEIGHT])
        roles.pop(MASTER, None)  # Only a half-precision target has a master weight, added below.
        roles[WEIGHT] = exact_parts
        # `is_weight` also matches roles such as each sharding rank's own copy of the weight.
        for role in filter(is_weight, source.roles):
            roles[role] = _cast_parts(roles[role], dtype)
        if dtype in HALF:
            findings.accept(f"lossy: weights are rounded to {dtype}")
            # Optimizer slots or a master weight show that the parameter is trained, and training in
            # half precision needs a master weight.
            if source.slots or MASTER in source.roles:
                roles[MASTER] = _cast_parts(exact_parts, "float32")
        return roles

    def _is_widened_router(self, source: Copy, target: Copy) -> bool:
        """Tells whether a half-precision PyTorch weight, such as an MoE router, is upcast.

        That applies to the weights that the target's family trains in float32 (`rule.float32`).
        """
        if not self._source.is_pytorch or source.dtype not in HALF or self._target_family is None:
            return False
        # The upcast is optional, unless the conversion has recorded it (`has_wide_routers`).
        if target.dtype != "float32" and not self._expected.has_wide_routers:
            return False
        match = self._target_family.match(target.key)
        return match is not None and match.rule.float32

    def _find_narrowed_type(self, source: Copy, target: Copy) -> str | None:
        """Returns the half type of a float32 PyTorch weight that the target's library narrows."""
        family = self._target_family
        if not self._source.is_pytorch or source.dtype != "float32" or family is None:
            return None
        # Like the upcast of routers, this is optional unless the conversion has recorded it.
        if target.dtype == "float32" and not self._expected.has_wide_routers:
            return None
        match = family.match(target.key)
        if match is None or not match.rule.half or len(self._half_types) != 1:
            return None
        dtype = self._expected.dtype or min(self._half_types)
        return dtype if dtype in HALF else None

    def _is_exempt_from_cast(self, source: Copy, target: Copy) -> bool:
        """Tells whether the cast is allowed to leave this tensor's dtype unchanged."""
        # Beside a quantised weight, any tensor but the bias counts as a quantisation scale.
        is_of_quantised_module = _get_module_key(source.key) in self._quantised_modules
        is_scale = is_of_quantised_module and not source.key.endswith("bias")
        if is_scale or source.dtype not in _CASTABLE:
            return True
        has_stayed_float32 = source.dtype == "float32" and target.dtype == "float32"
        if self._expected.casts_all or not has_stayed_float32:
            return False
        # In a model that has half-precision weights, a float32 weight is float32 on purpose.
        return self._has_half_weights or self._is_trained_in_float32(source, target)

    def _is_trained_in_float32(self, source: Copy, target: Copy) -> bool:
        """Tells whether the family keeps this weight in float32, or it belongs to a norm.

        A norm shows in the tensor name that Paddle generates, such as `layer_norm_0.w_0`.
        """
        # An import is cast in the form of its library, whose rules may differ from the first's.
        if self._source.is_pytorch and self._target_family:
            match = self._target_family.match(target.key)
            if match and match.rule.float32:
                return True
        tensor_names = [source.parameter.name, target.parameter.name]
        match = self._source.family.match(source.key) if self._source.family else None
        if match:
            if match.rule.float32:
                return True
            tensor_names.append(match.rule.name)
        return any("_norm" in name for name in tensor_names)


def _cast_parts(parts: list[View], dtype: str) -> list[View]:
    return [views.cast(part, dtype) for part in parts]


def _get_module_key(key: str) -> str:
    """Returns the key of the sublayer that has this tensor."""
    return key.rpartition(".")[0]
