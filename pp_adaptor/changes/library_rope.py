"""Carries the settings of rotary position embeddings from one library to another."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..conventions import rope
from ..conventions.config import Config, of_the_text
from ..conventions.windows import LAYER_TYPES, SLIDING
from ..model.facts import Doubt
from .settings_carrier import Carrier, ConfigReader, spell_setting

SCALING = "rope_scaling"
_LINEAR_KIND = "rope_scaling_type"
_PARTIAL = "partial_rotary_factor"
_LONGEST = "max_position_embeddings"
_ORIGINAL = "original_max_position_embeddings"


class _Stretch(NamedTuple):
    """YaRN and LongRoPE stretch a context of the original length by a factor."""

    original: float
    factor: float


def settle_rope_spelling(carrier: Carrier) -> None:
    """Leaves in the config the spelling that the source's library reads, where it has two."""
    written = of_the_text(carrier.config)
    if not isinstance(written.get(rope.NESTED), dict):
        return
    source = carrier.source
    if source.build.ignores_nested_rope:
        _drop_nested_rope(carrier)
    elif source.is_transformers:
        flat_scaling = written.get(SCALING)
        is_shared = not carrier.spec.rope_by_layer
        if is_shared and flat_scaling and not _are_alike(flat_scaling, carrier.settings[SCALING]):
            carrier.warn(
                f"the config's {SCALING} and {rope.NESTED} disagree. transformers reads the "
                "first, and the target's config has the second"
            )
    elif _PARTIAL in source.defaults:
        used = written.get(_PARTIAL, source.defaults[_PARTIAL])
        if used != carrier.settings.get(_PARTIAL, used):
            carrier.restate({_PARTIAL: used}, f"{source.title} ignores {_PARTIAL} in {rope.NESTED}")


def _drop_nested_rope(carrier: Carrier) -> None:
    with_nested = carrier.settings
    without_nested = {key: value for key, value in carrier.config.items() if key != rope.NESTED}
    flat_theta = without_nested.get("rope_theta")
    if flat_theta is None:
        usual = {key.key: key.default for key in carrier.spec.config} | carrier.source.defaults
        flat_theta = usual.get("rope_theta")
    is_same_theta = with_nested.get("rope_theta", flat_theta) == flat_theta
    is_same_scaling = _are_alike(with_nested.get(SCALING), without_nested.get(SCALING))
    if carrier.is_source_known:
        carrier.config = without_nested
        # The library saves a rope_theta with every config, so this one is not the job's own.
        if not is_same_theta and "rope_theta" not in without_nested:
            carrier.notes.assume(
                Doubt(
                    f"the job ran with this very config, and so with rope_theta={flat_theta}",
                    "If not, pass the config.json that the job has saved as --config.",
                )
            )
    if not (is_same_theta and is_same_scaling):
        values = {"rope_theta": flat_theta, SCALING: without_nested.get(SCALING)}
        carrier.restate(values, f"{carrier.source.title} ignores {rope.NESTED}")


def carry_rope(carrier: Carrier) -> None:
    scaling = _restate_scaling(carrier)
    if scaling is None:
        _switch_off_default_scaling(carrier)
    elif not _can_scale(carrier.target, rope.kind_of(scaling)):
        kind = rope.kind_of(scaling)
        carrier.warn(
            f"{carrier.target.title} has no {kind} rope scaling for this model, "
            f"which the config's {SCALING} asks for"
        )
    else:
        _carry_stretch(carrier, scaling)
    if carrier.source.build.shares_rope != carrier.target.build.shares_rope:
        _carry_local_rope(carrier, scaling)


def _effective(scaling: object) -> Config | None:
    """Returns the scaling, or None for one that scales nothing."""
    if not isinstance(scaling, dict):
        return None
    kind = rope.kind_of(scaling)
    if kind in ("default", "mrope") or (kind == "linear" and scaling.get("factor") == 1):
        return None
    return scaling


def _are_alike(first: object, second: object) -> bool:
    def normalise(scaling: Config | None) -> Config | None:
        if scaling is None:
            return None
        left_out = ("type", "rope_theta", _PARTIAL)
        values = {key: value for key, value in scaling.items() if key not in left_out}
        return values | {"rope_type": rope.kind_of(scaling)}

    return normalise(_effective(first)) == normalise(_effective(second))


def _can_scale(reader: ConfigReader, kind: str) -> bool:
    if SCALING in reader.fixed:
        return False
    if kind == "linear" and reader.build.scaling_key == _LINEAR_KIND:
        return True
    return not reader.build.rope_scalings or kind in reader.build.rope_scalings


def _scaling_in_two_keys(settings: Config) -> Config | None:
    """PaddleNLP's Llama has a spelling of its own."""
    if not settings.get(_LINEAR_KIND):
        return None
    return {"rope_type": settings[_LINEAR_KIND], "factor": settings.get("rope_scaling_factor", 1.0)}


def _scaling_of_source(carrier: Carrier) -> Config | None:
    """Returns the scaling that the source's library computes with."""
    source = carrier.source
    build = source.build
    settings = carrier.settings
    is_nested = isinstance(of_the_text(carrier.config).get(rope.NESTED), dict)
    if SCALING in source.fixed or (build.scaling_key == rope.NESTED and not is_nested):
        return None
    scaling = settings.get(SCALING)
    # Only transformers takes a null for a key that is left out.
    is_left_out = not scaling if source.is_transformers else SCALING not in settings
    if is_left_out and not is_nested:
        scaling = source.defaults.get(SCALING)
    scaling = _effective(scaling)
    kind_key = build.rope_kind_key or "rope_type"
    if scaling and build.rope_scalings and scaling.get(kind_key) not in build.rope_scalings:
        scaling = None
    if scaling is None and build.scaling_key == _LINEAR_KIND:
        return _effective(_scaling_in_two_keys(settings))
    return scaling


def _restate_scaling(carrier: Carrier) -> Config | None:
    """Makes the config name no scaling but that of the source's library, and returns that."""
    scaling = _scaling_of_source(carrier)
    settings = carrier.settings
    title = carrier.source.title
    in_two_keys = _scaling_in_two_keys(settings)
    if in_two_keys and not _are_alike(in_two_keys, scaling):
        is_passed_on = not carrier.source.is_transformers or carrier.target.build.scaling_key
        if _effective(in_two_keys) and is_passed_on:
            ignored = spell_setting(_LINEAR_KIND, settings[_LINEAR_KIND])
            carrier.restate({_LINEAR_KIND: None}, f"{title} ignores {ignored}")
        in_two_keys = None
    stated = _effective(settings.get(SCALING))
    if stated and not _are_alike(stated, scaling):
        carrier.restate({SCALING: scaling}, f"{title} ignores {spell_setting(SCALING, stated)}")
    elif scaling and not stated and not in_two_keys:
        carrier.restate({SCALING: scaling}, f"{title} has a {SCALING} by default")
    return scaling


def _switch_off_default_scaling(carrier: Carrier) -> None:
    target = carrier.target
    is_spelled_out = rope.NESTED in carrier.config or carrier.settings.get(SCALING)
    if target.is_transformers and target.defaults.get(SCALING) and not is_spelled_out:
        reason = f"transformers has a {SCALING} by default"
        carrier.restate({SCALING: {"rope_type": "default"}}, reason)


def _stretch_of(reader: ConfigReader, settings: Config, scaling: Config) -> _Stretch | None:
    """Returns None where the config lacks a number that it takes."""
    longest = settings.get(_LONGEST, reader.defaults.get(_LONGEST))
    at_the_top = settings.get(_ORIGINAL, reader.defaults.get(_ORIGINAL))
    factor = scaling.get("factor")
    if reader.build.rope_factor == "from_lengths":
        original = at_the_top if "long_factor" in scaling else scaling.get(_ORIGINAL)
        if original:
            factor = None
    else:
        original = at_the_top or scaling.get(_ORIGINAL)
    original = original or longest
    if not isinstance(original, int | float) or original <= 0:
        return None
    if factor is None and isinstance(longest, int | float):
        factor = longest / original
    return _Stretch(original, factor) if isinstance(factor, int | float) else None


def _carry_stretch(carrier: Carrier, scaling: Config) -> None:
    is_longrope = "long_factor" in scaling
    if not is_longrope and rope.kind_of(scaling) != "yarn":
        return
    source = carrier.source
    target = carrier.target
    settings = carrier.settings
    usual = {key.key: key.default for key in carrier.spec.config if key.key == _LONGEST}
    if _LONGEST not in source.defaults:
        settings = usual | settings
    wanted = _stretch_of(source, settings, scaling)
    unchanged = _stretch_of(target, settings, scaling)
    if wanted is None or unchanged is None:
        return
    is_factor_unused = is_longrope and scaling.get("attention_factor") is not None
    is_same_factor = is_factor_unused or math.isclose(wanted.factor, unchanged.factor)
    if is_same_factor and wanted.original == unchanged.original:
        return
    reason = (
        f"{source.title} reads the config's {SCALING} as a factor of {wanted.factor:g} on "
        f"{wanted.original} positions, and {target.title} as {unchanged.factor:g} on "
        f"{unchanged.original}"
    )
    if target.build.rope_factor == "from_lengths":
        values = _stretch_by_lengths(wanted, scaling)
    else:
        values = _stretch_by_factor(wanted, scaling, settings)
    if values is None:
        carrier.warn(reason)
    else:
        carrier.restate(values, reason)


def _stretch_by_lengths(stretch: _Stretch, scaling: Config) -> Config | None:
    longest = stretch.original * stretch.factor
    if not math.isfinite(longest) or not math.isclose(longest, round(longest)):
        return None
    values: Config = {_LONGEST: round(longest)}
    if "long_factor" in scaling:
        values[_ORIGINAL] = stretch.original
    elif scaling.get(_ORIGINAL) != stretch.original:
        values[SCALING] = scaling | {_ORIGINAL: stretch.original}
    return values


def _stretch_by_factor(stretch: _Stretch, scaling: Config, settings: Config) -> Config | None:
    # Latent attention also scales its scores by the factor, and there takes it as it is written.
    scales_scores = "kv_lora_rank" in settings and scaling.get("mscale_all_dim")
    if scales_scores and stretch.factor != scaling.get("factor"):
        return None
    values: Config = {SCALING: scaling | {"factor": stretch.factor, _ORIGINAL: stretch.original}}
    if settings.get(_ORIGINAL, stretch.original) != stretch.original:
        values[_ORIGINAL] = stretch.original
    return values


def _carry_local_rope(carrier: Carrier, scaling: Config | None) -> None:
    """One of the two libraries gives its sliding layers the rope of the other layers."""
    settings = carrier.spec.defaults | carrier.settings
    local_key = carrier.spec.rope_by_layer.get(SLIDING)
    layer_types = settings.get(LAYER_TYPES)
    if local_key is None or (isinstance(layer_types, list) and SLIDING not in layer_types):
        return
    sharing = carrier.source if carrier.source.build.shares_rope else carrier.target
    if scaling:
        carrier.warn(f"only {sharing.title} applies {SCALING} to the sliding layers too")
    theta = settings.get("rope_theta")
    if settings.get(local_key) == theta:
        return
    ignored = spell_setting(local_key, settings.get(local_key))
    reason = f"{sharing.title} ignores {ignored}, and gives the sliding layers rope_theta"
    if sharing is carrier.source:
        carrier.restate({local_key: theta}, reason)
    else:
        carrier.warn(reason)
