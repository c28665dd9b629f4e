"""Moves a model between one library's build of it and its plain form.

A *family* describes an architecture, and a *build* is how one Paddle library constructs it: which
keys it renames, and which weights it fuses, transposes or stacks. The *plain form* has the keys of
the family's file, its experts one by one, and every linear weight as [in, out]. It lies between
any two libraries, and between each of them and transformers.

A *block* is a transformer layer. The *extra* blocks are those for multi-token prediction (MTP).
*Stacked* experts are one tensor with a leading expert axis.

Every function here needs whole tensors, and not the parts of tensor-parallel ranks.
"""

from __future__ import annotations

from msgspec.structs import replace

from ..conventions import patterns
from ..conventions.config import flatten_text_config, read_whole_number, replace_text_setting
from ..conventions.keys import NUMBERED_KEY
from ..errors import InputError
from ..families import entries
from ..families.family import MTP_ONLY_SUBLAYERS, Family
from ..families.schema import PLAIN_ROOT
from ..families.splits import Splits
from ..model.model import Model, Parameter
from ..model.notes import Notes
from ..model.tensor import Tensor
from . import classifiers, transformers_config
from .editing import drop_parameters, rename_keys
from .fusing import set_fused_sublayers, unfuse_all
from .rearranging import rearrange_for_library, undo_rearrangements
from .settings_carrier import format_setting
from .stacking import stack_experts, unstack_experts

_SUBLAYERS_OF_A_BLOCK = ("self_attn", "mlp", "input_layernorm", "post_attention_layernorm")


def convert_to_plain(model: Model, family: Family) -> Model:
    """Converts a model from its library's build to the plain form.

    Fused weights stay fused, unless the library rearranges tensors before it fuses them.
    """
    _refuse_reordered_experts(model, family)
    _refuse_other_switches(model, family)
    if family.library.block_offset_setting:  # This library need not number its blocks from 0.
        first_number = min(entries.find_block_numbers(model, family), default=0)
        model = _shift_block_numbers(model, family, -first_number)

    build = family.build
    # `build.keys` maps plain patterns to the library's, so we undo it from last to first.
    renamings = [(renamed, plain) for plain, renamed in reversed(build.keys.items())]
    if build.mtp_block_key:
        renamings.append((build.mtp_block_key, ""))  # This undoes `_nest_extra_blocks`.
    if renamings:
        model = rename_keys(model, lambda key: patterns.replace_patterns(key, renamings))
    model = unstack_experts(model, family)
    if build.rearranged:
        model = undo_rearrangements(unfuse_all(model, family), family)
    return _transpose_out_in_weights(model, family)


def convert_from_plain(model: Model, family: Family, stacks_experts: bool) -> Model:
    """Converts a model from the plain form to the build of the family's library."""
    build = family.build
    library = family.library
    _refuse_reordered_experts(model, family)
    _refuse_other_switches(model, family)
    model = _turn_switches_on(model, family)
    model = _transpose_out_in_weights(model, family)
    model = rearrange_for_library(model, family)
    # An architecture that has stacks of its own has them already, wherever the library wants them.
    has_native_stacks = bool(family.file.huggingface and family.file.huggingface.stacks)
    if stacks_experts and library.stacking and not has_native_stacks:
        model = stack_experts(unfuse_all(model, family), library.stacking)
    fused_names = find_sublayers_fused_on_import(family) & family.fusable.keys()
    if fused_names:
        model = set_fused_sublayers(model, family, fused_names)
    if build.mtp_block_key:
        model = _nest_extra_blocks(model, build.mtp_block_key)
    if build.keys:
        model = rename_keys(model, lambda key: patterns.replace_patterns(key, build.keys.items()))
    config = model.config or {}
    if config.get(library.block_offset_setting):
        first_number = read_whole_number(config, library.block_offset_setting) or 0
        model = _shift_block_numbers(model, family, first_number)
    return model


def find_sublayers_fused_on_import(family: Family) -> set[str]:
    """Returns the sublayers, such as qkv_proj, that are fused when a model enters the library."""
    mapping = family.file.huggingface
    if mapping and mapping.fuse_on_import:  # Paddle's model fuses all that the family can fuse.
        return set(family.fusable)
    always_fused_by_library = family.build.fused
    return set(always_fused_by_library)


def asks_for_stacks(model: Model, family: Family) -> bool:
    """Returns whether the model's config makes the family's library stack each layer's experts."""
    stacking = family.library.stacking
    if stacking is None or model.config is None:
        return False
    return bool(model.config.get(stacking.flag))


def _refuse_reordered_experts(model: Model, family: Family) -> None:
    """Refuses a config under which the library arranges its stacks in a way that we cannot undo."""
    stacking = family.library.stacking
    config = model.config or {}
    if stacking and config.get(stacking.unsupported_flag):
        raise InputError(
            f"the config has {stacking.unsupported_flag}, "
            "whose experts change their order in training"
            "\nOnly the degrees of such a model can be changed."
        )


def _refuse_other_switches(model: Model, family: Family) -> None:
    """Refuses a config with which the library builds other tensors than the family describes."""
    config = flatten_text_config(model.config or {})
    # A job takes its runtime settings from its arguments, so the config's value shows nothing.
    run_settings = transformers_config.select_run_settings(family.library, config)
    for key, is_on in family.build.switches.items():
        if key not in run_settings and config.get(key) is not None and bool(config[key]) != is_on:
            raise InputError(
                f"the config has {format_setting(key, config[key])}, with which "
                f"{family.library.title} builds other tensors than those of a {family.name}\n"
                "Only the degrees of such a model can be changed."
            )


def _turn_switches_on(model: Model, family: Family) -> Model:
    config = model.config
    if config is None:
        return model
    for key, is_on in family.build.switches.items():
        if is_on:
            config = replace_text_setting(config, key, True)
    return replace(model, config=config)


def _transpose_out_in_weights(model: Model, family: Family) -> Model:
    """Transposes the weights that the library holds as [out, in], to or from the plain form."""
    out_in_patterns = family.build.untransposed  # These are laid out as in PyTorch.
    if not out_in_patterns:
        return model

    def transpose_if_listed(key: str, parameter: Parameter) -> Parameter:
        if key.endswith(".weight") and patterns.has_any_pattern(out_in_patterns, key):
            return parameter.map_tensors(Tensor.transpose)
        return parameter

    return model.map_parameters(transpose_if_listed)


def _shift_block_numbers(model: Model, family: Family, shift: int) -> Model:
    """Adds `shift` to the number in each block's keys.

    Some libraries pad the start of a pipeline with layers that have no weights. They count those
    among the blocks, so the first real block is not number 0.
    """
    if not shift:
        return model
    if model.has_pipeline_keys:  # Such keys (`4.mlp.weight`) number pipeline entries, not blocks.
        return model
    # The stem is what precedes a block's number, such as `model.layers.`.
    block_stem = entries.find_block_stem(model.full_keys(), family)

    def shift_key(key: str) -> str:
        match = NUMBERED_KEY.fullmatch(key)
        if match is None:
            return key
        stem, number, rest = match.groups()
        if stem != block_stem:
            return key
        return f"{stem}{int(number) + shift}.{rest}"

    return rename_keys(model, shift_key)


def _nest_extra_blocks(model: Model, wrapper_name: str) -> Model:
    """Moves the ordinary sublayers of each extra block under `wrapper_name`.

    In some libraries an MTP block holds an ordinary block as a sublayer, so that `layers.61.mlp`
    becomes `layers.61.transformer_layer.mlp`.
    """
    block_prefixes = set()
    for key in model.full_keys():
        for sublayer in MTP_ONLY_SUBLAYERS:
            if match := patterns.find_in_key(sublayer, key):
                block_prefixes.add(key[: match.start()])
    ordinary_sublayers = _collect_ordinary_sublayers(model, block_prefixes)

    def nest_key(key: str) -> str:
        for prefix in block_prefixes:
            if not key.startswith(prefix):
                continue
            key_in_block = key.removeprefix(prefix)
            sublayer, _, _ = key_in_block.partition(".")
            if sublayer in ordinary_sublayers:
                return f"{prefix}{wrapper_name}.{key_in_block}"
        return key

    return rename_keys(model, nest_key)


def _collect_ordinary_sublayers(model: Model, extra_prefixes: set[str]) -> set[str]:
    """Returns the names of the sublayers that the blocks before the extra ones have."""
    stems = {prefix.rstrip(".0123456789") + "." for prefix in extra_prefixes}
    sublayers = set(_SUBLAYERS_OF_A_BLOCK)
    for key in model.full_keys():
        match = NUMBERED_KEY.fullmatch(key)
        if match and match["stem"] in stems and not key.startswith(tuple(extra_prefixes)):
            sublayers.add(match["rest"].partition(".")[0])
    return sublayers


def convert_between_libraries(
    model: Model, source_family: Family, target_family: Family, stacks_experts: bool, notes: Notes
) -> Model:
    """Returns the model as another Paddle library builds it, with its optimizer state.

    The two families are the same architecture, each as one of the two libraries builds it.
    """
    model = convert_to_plain(model, source_family)
    model = unfuse_all(model, source_family)

    # `.plain` is a family without its library's renamings, except of a key's first component.
    plain_source = source_family.plain
    plain_target = target_family.plain
    mapping = source_family.file.huggingface
    if mapping and model.config is not None:
        # The family says how each library's config maps to transformers', so we go through that.
        exported_config = transformers_config.export_config(model, plain_source, mapping)
        # These affect how the model runs and not its results, and are carried over directly.
        run_settings = transformers_config.select_run_settings(target_family.library, model.config)
        imported_config = transformers_config.import_config(exported_config, plain_target, mapping)
        if classifier := classifiers.find_classifier(model, plain_source, notes):
            imported_config |= classifiers.import_settings(
                classifier, imported_config, plain_target
            )
        model = replace(model, config=run_settings | imported_config)
        # `mapping.ignored` has the patterns of the keys that a converted model leaves out.
        model = drop_parameters(model, lambda key: patterns.has_any_pattern(mapping.ignored, key))
    model = _orient_head(model, plain_source, plain_target)

    old_root = find_root_prefix(model, plain_source)
    new_root = f"{plain_target.file.root or PLAIN_ROOT}."
    model = rename_keys(model, lambda key: replace_prefix(key, old_root, new_root))
    model = convert_from_plain(model, target_family, stacks_experts)

    # The target's library constructs the tensors in its own order, and generates its own tensor
    # names (`linear_6.w_0`). So the source's names and order are marked as unknown.
    model = model.map_parameters(lambda _, parameter: replace(parameter, name=""))
    return replace(model, has_key_order=False)


def find_root_prefix(model: Model, family: Family) -> str:
    """Returns the prefix of the keys in the model's backbone, such as `llama.` or `model.`."""
    block_stem = entries.find_block_stem(model.full_keys(), family)
    # The family's prefix is the default, but the model's own block keys may show another.
    return entries.move_to_model_root(f"{family.file.root}.", family, block_stem)


def replace_prefix(key: str, old_prefix: str, new_prefix: str) -> str:
    if key.startswith(old_prefix):
        return new_prefix + key.removeprefix(old_prefix)
    return key


def _orient_head(model: Model, source_family: Family, target_family: Family) -> Model:
    """Transposes an untied output layer, if the two libraries store it in opposite layouts."""
    splits = Splits(model, source_family)
    target_axis = 1 if target_family.library.head == "hidden_by_vocab" else 0

    def orient_parameter(key: str, parameter: Parameter) -> Parameter:
        is_untied_head = patterns.find_suffix(source_family.head, key) and not parameter.tied_to
        if is_untied_head and splits.find_vocabulary_axis(key, parameter) != target_axis:
            return parameter.map_tensors(Tensor.transpose)
        return parameter

    return model.map_parameters(orient_parameter)
