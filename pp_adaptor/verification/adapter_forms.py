"""Compares a LoRA in PEFT's form with the same LoRA in a Paddle library's.

The two are compared by what they compute, since either may have fused sublayers, and fusing pads
the factors to a higher rank.

The factors are a LoRA's two thin matrices, A and B. `trained` has the whole weights that were
trained beside them. A `spelling` says how one checkpoint names, transposes and fuses its weights.
Its `table` is the key of the word embedding, and its `head` that of the output layer. Its
`family` describes the architecture, and lists the sublayers that can be fused.

A `Side` is the source or the target, and its `copies` are its parameters. A `View` is a tensor that
is read lazily, one box of slices at a time. `expected` has the changes that the user asked for.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ..conventions.config import Config
from ..conventions.lora import keeps_tie
from ..errors import list_some
from ..families.spelling import is_tied_by_config
from . import views
from .expectations import Expectations
from .findings import Findings
from .lora_weights import Factors, PlainWeights
from .sides import Side
from .sizes import compare_tensor
from .views import View

_PROBE_COUNT = 4
"""Two adapters are given this many random inputs."""
_ROUNDING_ERROR = 1e-13
"""This allows generously for float64's rounding, and is far below that of any stored type."""


def compare_adapters(
    source: Side, target: Side, expected: Expectations, findings: Findings
) -> None:
    if expected.dtype:
        findings.accept(f"lossy: weights are rounded to {expected.dtype}")
        cast = partial(views.cast, dtype=expected.dtype)
        source = replace(source, copies=[copy.map_views(cast) for copy in source.copies])
    source_weights = PlainWeights(source, expected.lora_alpha)
    target_weights = PlainWeights(target, expected.lora_alpha)
    # If the target's model is tied, and PEFT trained the table and the head as one tensor
    # (`ensure_weight_tying`), then a weight that the source saved for either stands for both.
    if target_weights.spelling.is_tied and keeps_tie(source_weights.settings):
        source_weights.copy_tied_tensor()
    if not target.is_pytorch:  # These check that a Paddle library would load the target rightly.
        config = target.checkpoint.model.config or {}
        _check_tied_pair(target_weights, config, findings)
        _check_fused_layers(target_weights, config, findings)

    _undo_unequal_fusions(source_weights, target_weights)
    findings.is_exact = False  # Products are compared within rounding, and not bit for bit.
    source_name = str(source.checkpoint.storage)
    target_name = str(target.checkpoint.storage)
    _compare_all_factors(source_weights, target_weights, source_name, target_name, findings)
    _compare_trained(source_weights, target_weights, source_name, target_name, findings)


def _undo_unequal_fusions(source: PlainWeights, target: PlainWeights) -> None:
    """Splits each fused or stacked tensor, unless both sides have it and fuse it alike."""
    common_keys = {*source.factors, *source.trained} & {*target.factors, *target.trained}

    def is_alike_on_both(key: str) -> bool:
        if key not in common_keys:
            return False
        return source.spelling.find_fusion(key) == target.spelling.find_fusion(key)

    source.take_apart(stays_whole=is_alike_on_both)
    target.take_apart(stays_whole=is_alike_on_both)


def _compare_all_factors(
    source: PlainWeights,
    target: PlainWeights,
    source_name: str,
    target_name: str,
    findings: Findings,
) -> None:
    for key, factors in source.factors.items():
        if key in target.factors:
            _compare_factors(key, factors, target.factors[key], findings)
        else:
            findings.differ(f"only {source_name} adapts {key}")
    for key, factors in target.factors.items():
        # A fused sublayer has zeros for those of its parts that were not adapted.
        if key not in source.factors and not views.is_zero(factors.b):
            findings.differ(f"only {target_name} adapts {key}")


def _compare_factors(key: str, source: Factors, target: Factors, findings: Findings) -> None:
    probed_source = _feed_random_inputs(source)
    # `multiply(error)` is scale * A @ B, shifted by the most that rounding could shift it.
    lowest = probed_source.multiply(-_ROUNDING_ERROR)
    highest = probed_source.multiply(_ROUNDING_ERROR)
    actual = _feed_random_inputs(target).multiply()
    compare_tensor(f"the adapter of {key}", [lowest], [actual], findings, ceilings=[highest])


def _feed_random_inputs(factors: Factors) -> Factors:
    """Returns the factors with `inputs @ A` in place of A, for a few fixed random inputs.

    Their product is then the adapter's output for those inputs, which is far smaller than `A @ B`.
    """
    whole_box = tuple(slice(0, length) for length in factors.a.shape)
    a = factors.a.read(whole_box).astype(np.float64)
    inputs = np.random.default_rng(0).standard_normal((_PROBE_COUNT, a.shape[-2]))
    outputs = inputs @ a
    return factors._replace(a=View("float64", outputs.shape, lambda box: outputs[box]))


def _compare_trained(
    source: PlainWeights,
    target: PlainWeights,
    source_name: str,
    target_name: str,
    findings: Findings,
) -> None:
    """Compares the whole weights that were trained beside the factors."""
    for key, weight in source.trained.items():
        if key in target.trained:
            compare_tensor(key, [weight], [target.trained[key]], findings)
        else:
            findings.differ(f"only {source_name} has {key}")
    for key in target.trained:
        if key not in source.trained:
            findings.differ(f"only {target_name} has {key}")


def _check_tied_pair(adapter: PlainWeights, config: Config, findings: Findings) -> None:
    """Reports an embedding table and an output layer that differ, though the config ties them.

    A tied model loads both into one [vocabulary, hidden] tensor.
    """
    spelling = adapter.spelling
    if not (config and is_tied_by_config(config, spelling.family)):
        return
    if (
        spelling.word_table_key not in adapter.trained
        or spelling.output_layer_key not in adapter.trained
    ):
        return
    head = views.transpose(adapter.trained[spelling.output_layer_key])
    is_the_table = views.are_equal(head, adapter.trained[spelling.word_table_key])
    is_saved_vocabulary_by_hidden = spelling.is_transposed(spelling.output_layer_key)
    if not (is_saved_vocabulary_by_hidden and is_the_table):
        findings.differ("the target's config is tied, but its output layer is not its word table")


def _check_fused_layers(adapter: PlainWeights, config: Config, findings: Findings) -> None:
    """Reports factors for a sublayer that the config does not build, as a library ignores them.

    For example, a model with fuse_attention_qkv=True has a qkv_proj, and no q_proj.
    """
    family = adapter.spelling.family
    if family is None:
        return
    adapted_modules = {name for key in adapter.factors for name in key.split(".")}
    for fused_name, rule in family.fusable.items():
        if rule.config_flag not in config:
            continue
        is_fused = config[rule.config_flag]
        unbuilt_modules = set(rule.parts) if is_fused else {fused_name}
        ignored_modules = sorted(adapted_modules & unbuilt_modules)
        if ignored_modules:
            findings.differ(
                f"the target adapts {list_some(ignored_modules)}, which a model with "
                f"{rule.config_flag}={is_fused} does not have"
            )
