"""Drafts a family file from the mapping statements of a model of PaddleFormers.

    .venv-paddleformers/bin/python -m tools.draft_family MODEL_TYPE [--published FOLDER]

Statements show the keys, the transposes and the fusions. They do not show how tensor parallelism
splits a tensor, so that is guessed from its name. A line that says CHECK needs the model's source.

The draft's *plain* keys are those of the Hugging Face folder, with fused sublayers in the place of
their parts. A *sublayer* is a key without `.weight` or `.bias`, and has `*` for each number.
"""

import argparse
import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pp_adaptor import peek
from pp_adaptor.conventions.patterns import mask_numbers, replace_patterns
from pp_adaptor.families.catalog import load_libraries
from tools import formers_statements
from tools.statement_tracing import Recipe, trace_statements

_ORDERS_BY_MACRO = {
    "fused_qkv": "by_kv_group",
    "fused_qkv_old": "q_then_k_then_v",
    "fused_ffn": "gate_then_up",
}
_USUAL_SPLITS = {
    "q_proj": "column, heads: query",
    "q_b_proj": "column, heads: query",
    "kv_b_proj": "column, heads: query",
    "k_proj": "column, heads: kv",
    "v_proj": "column, heads: kv",
    "gate_proj": "column",
    "up_proj": "column",
    "o_proj": "row",
    "down_proj": "row",
}
_DOWN_PROJECTIONS = ("down_proj", "w2")
_MTP_BLOCK_KEY = "transformer_layer"
_OUTER_SUBLAYERS = ("embed_tokens", "lm_head")
"""The family `decoder`, which every draft extends, has the rules for these."""


@dataclass(frozen=True)
class Sublayer:
    plain: str
    built: str
    recipe: Recipe

    @property
    def name(self) -> str:
        return self.plain.rpartition(".")[2]

    @property
    def parts(self) -> list[str]:
        """These are the sublayers of the Hugging Face folder that it is made of."""
        return [_strip_leaf(source) for source in self.recipe.sources]

    @property
    def order(self) -> str | None:
        """This is its fused order, or None if it has none that the statements name."""
        if self.recipe.is_cut:  # Statements that deal out q, k and v by hand do so by groups.
            return "by_kv_group" if len(self.parts) == 3 else None
        for macro, order in _ORDERS_BY_MACRO.items():
            if macro in self.recipe.options:
                return order
        return "gate_then_up" if len(self.parts) == 2 else None

    @property
    def is_fused_by_rank(self) -> bool:
        """Only a macro knows the ranks, so a plain join means that no rank splits the tensor."""
        return self.order == "by_kv_group" or not self.recipe.options.isdisjoint(_ORDERS_BY_MACRO)


@dataclass
class Build:
    """This is what one library's statements say."""

    sublayers: list[Sublayer]
    has_mtp_block: bool
    rules: dict[str, str] = field(default_factory=dict)
    """For each pattern, this is the text of its rule."""


def draft_family(
    model_type: str,
    statements_by_library: dict[str, list[str]],
    architecture: str,
    published_keys: Collection[str] = (),
) -> str:
    """Returns the text of a family file. A published key without a statement stays as it is."""
    builds = {
        library: _trace_build(statements, published_keys)
        for library, statements in statements_by_library.items()
    }
    first = next(iter(builds.values()))
    stem = _find_block_stem(first.sublayers)
    for build in builds.values():
        build.rules = _draft_rules(build.sublayers, stem)
    transposed = set().union(*(_collect_transposed(build, stem) for build in builds.values()))

    lines = [f"name: {model_type}", "extends: decoder", f"model_types: [{model_type}]"]
    lines += ["", "tensors:", *(f"  {rule}" for rule in first.rules.values())]
    lines += _draft_pipeline(first.sublayers, stem)
    lines += ["", "libraries:"]
    for library, build in builds.items():
        lines.append(f"  {library}:")
        lines += [f"    {line}" for line in _draft_build(library, build, first, transposed, stem)]
    lines += ["", "huggingface:", f"  model_type: {model_type}", f"  architecture: {architecture}"]
    lines.append(f"  transposed: {_format_list(sorted(transposed))}")
    return "\n".join(lines) + "\n"


def _trace_build(statements: list[str], published_keys: Collection[str]) -> Build:
    recipes = trace_statements(statements)
    used_keys = {source for recipe in recipes.values() for source in recipe.sources}
    for key in sorted(set(map(mask_numbers, published_keys)) - used_keys):
        recipes.setdefault(key, Recipe((key,)))

    sublayers = {}
    for key, recipe in recipes.items():
        built = replace_patterns(key, [(_MTP_BLOCK_KEY, "")])
        plain = "lm_head.weight" if built.endswith("lm_head.weight") else recipe.sources[0]
        if _strip_leaf(plain) != plain and _strip_leaf(built) != built:
            plain, built = _strip_leaf(plain), _strip_leaf(built)
        if len(recipe.sources) > 1:
            plain = f"{plain.rpartition('.')[0]}.{built.rpartition('.')[2]}"
        # A weight says more than its bias, and an ordinary block more than one within an MTP layer.
        if key.endswith(".bias") or _MTP_BLOCK_KEY in key.split("."):
            sublayers.setdefault(built, Sublayer(plain, built, recipe))
        else:
            sublayers[built] = Sublayer(plain, built, recipe)
    has_mtp_block = any(_MTP_BLOCK_KEY in key.split(".") for key in recipes)
    return Build(list(sublayers.values()), has_mtp_block)


def _strip_leaf(key: str) -> str:
    return key.removesuffix(".weight").removesuffix(".bias")


def _find_block_stem(sublayers: list[Sublayer]) -> str:
    """Returns what precedes the numbers of the language model's blocks, and not a tower's."""
    stems = [
        sublayer.plain.partition(".*.")[0] for sublayer in sublayers if ".*." in sublayer.plain
    ]
    return min(stems, key=lambda stem: (not stem.endswith("layers"), "vis" in stem, "mtp" in stem))


def _make_pattern(key: str, stem: str) -> str:
    if key.startswith(f"{stem}.*."):
        return key.removeprefix(f"{stem}.*.")
    return key.removeprefix("model.")


def _collect_transposed(build: Build, stem: str) -> set[str]:
    """Returns the patterns of the transposed sources. A vector is its own transpose."""
    return {
        _make_pattern(part, stem)
        for sublayer in build.sublayers
        if sublayer.recipe.is_transposed and sublayer.name not in _OUTER_SUBLAYERS
        for part in sublayer.parts
    }


def _draft_rules(sublayers: list[Sublayer], stem: str) -> dict[str, str]:
    rules = {}
    for sublayer in sublayers:
        if sublayer.name not in _OUTER_SUBLAYERS:
            pattern = _make_pattern(sublayer.plain, stem)
            fields, remark = _draft_rule(sublayer, sublayers, stem)
            rules[pattern] = f"- {{match: {pattern}, {fields}}}"
            if remark:
                rules[pattern] += f"  # CHECK: {remark}"
    return rules


def _draft_rule(sublayer: Sublayer, sublayers: list[Sublayer], stem: str) -> tuple[str, str]:
    """Returns the fields of a sublayer's rule, and what is left to check about it."""
    recipe = sublayer.recipe
    is_permuted = any(option.startswith("permute") for option in recipe.options)
    part_names = [part.rpartition(".")[2] for part in sublayer.parts]
    if sublayer.order is None and (recipe.is_cut or is_permuted or len(part_names) > 1):
        return "split: replicated", f"it is rearranged from {', '.join(part_names)}"
    if sublayer.order:
        fields = "split: column" if sublayer.is_fused_by_rank else "split: replicated"
        fields += f", fused: {sublayer.order}"
        if sublayer.order != "gate_then_up":
            fields += ", heads: kv"
        if len(sublayer.parts) == 1:
            return fields, "transformers fuses it too, so name its parts"
        remark = "the statements spell out an order, which may be another" if recipe.is_cut else ""
        return f"{fields}, parts: {_format_list(part_names)}", remark
    return _guess_unfused_rule(sublayer, sublayers, stem)


def _guess_unfused_rule(
    sublayer: Sublayer, sublayers: list[Sublayer], stem: str
) -> tuple[str, str]:
    fused = [other for other in sublayers if other.order]
    parent = sublayer.plain.rpartition(".")[0]
    partners = [other for other in fused if other.plain.rpartition(".")[0] == parent]
    if partners and sublayer.name in _DOWN_PROJECTIONS:
        return ("split: row" if partners[0].is_fused_by_rank else "split: replicated"), ""
    if sublayer.plain.startswith(f"{stem}.") and sublayer.name in _USUAL_SPLITS:
        return f"split: {_USUAL_SPLITS[sublayer.name]}", "guessed from its name"

    fields = "split: replicated"
    if "dtype='float32'" in sublayer.recipe.options:
        fields += ", float32: true"
    if any(part.endswith(f".{sublayer.name}") for other in fused for part in other.parts):
        fields += ", never_fused: true"
    return fields, "" if "norm" in sublayer.name else "is it split?"


def _draft_pipeline(sublayers: list[Sublayer], stem: str) -> list[str]:
    """Returns the sections that differ from `decoder`'s, if the language model is nested."""
    parent = stem.rpartition(".")[0]
    if parent in ("model", ""):
        return []
    towers = {
        ".".join(sublayer.plain.split(".")[:2])
        for sublayer in sublayers
        if not sublayer.plain.startswith((f"{parent}.", "lm_head", "mtp."))
    }
    return [
        "",
        "pipeline:",
        *(f"  - {{model: {tower}, entry: {tower.rpartition('.')[2]}}}" for tower in sorted(towers)),
        f"  - {{model: {parent}.embed_tokens, entry: embed_tokens}}",
        f"  - {{model: {stem}, blocks: true}}",
        f"  - {{model: {parent}.norm}}",
        "  - {model: lm_head, entry: lm_head}",
        f"tied: {{table: {parent}.embed_tokens.weight}}",
    ]


def _draft_build(
    library: str, build: Build, first_build: Build, transposed: set[str], stem: str
) -> list[str]:
    fused_names = sorted({sublayer.name for sublayer in build.sublayers if sublayer.order})
    lines = [f"fused: {_format_list(fused_names)}"]
    all_parts = {_make_pattern(part, stem) for item in build.sublayers for part in item.parts}
    if untransposed := (transposed & all_parts) - _collect_transposed(build, stem):
        lines.append(f"untransposed: {_format_list(sorted(untransposed))}")
    if build.has_mtp_block:
        lines.append(f"mtp_block_key: {_MTP_BLOCK_KEY}")
    if keys := _draft_keys(build.sublayers, load_libraries()[library].builds.keys):
        lines += ["keys:", *(f"  {plain}: {built}" for plain, built in keys.items())]
    rules = [rule for key, rule in build.rules.items() if rule != first_build.rules.get(key)]
    if rules:
        lines += ["tensors:", *(f"  {rule}" for rule in rules)]
    return lines


def _draft_keys(sublayers: list[Sublayer], library_keys: dict[str, str]) -> dict[str, str]:
    """Returns the renamings that the library's own lack. Each is as short as it can safely be."""
    keys = dict(library_keys)
    # Renamings are undone from the last, so `mlp.gate.bias` must come after `mlp.gate`.
    for sublayer in sorted(sublayers, key=lambda sublayer: sublayer.built.count(".")):
        if replace_patterns(sublayer.plain, keys.items()) == sublayer.built:
            continue
        for plain, built in _list_renamings(sublayer):
            if _is_harmless(keys | {plain: built}, keys, sublayers):
                keys[plain] = built
                break
        else:
            keys[sublayer.plain] = sublayer.built
    return {plain: built for plain, built in keys.items() if library_keys.get(plain) != built}


def _list_renamings(sublayer: Sublayer) -> list[tuple[str, str]]:
    """Returns the pairs of patterns that turn the plain key into the built one, shortest first."""
    plain = sublayer.plain.split(".")
    built = sublayer.built.split(".")
    renamings = []
    for start in range(min(len(plain), len(built))):
        for cut in range(min(len(plain), len(built)) - start):
            old = plain[start : len(plain) - cut]
            new = built[start : len(built) - cut]
            renaming = (".".join(old), ".".join(new))
            is_named = "*" not in (old[0], new[0], old[-1], new[-1])
            if is_named and replace_patterns(sublayer.plain, [renaming]) == sublayer.built:
                renamings.append(renaming)
    return sorted(renamings, key=lambda renaming: len(renaming[0]))


def _is_harmless(
    new_keys: dict[str, str], old_keys: dict[str, str], sublayers: list[Sublayer]
) -> bool:
    """Tells whether every key that a new renaming changes comes out right, and can be restored."""
    inverse = [(built, plain) for plain, built in reversed(new_keys.items())]
    for sublayer in sublayers:
        renamed = replace_patterns(sublayer.plain, new_keys.items())
        if renamed not in (sublayer.built, replace_patterns(sublayer.plain, old_keys.items())):
            return False
        if replace_patterns(renamed, inverse) != sublayer.plain:
            return False
    return True


def _format_list(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"


def draft_from_library(model_type: str, published: str | None = None) -> str:
    """Drafts the family of an installed model. `published` is a Hugging Face folder of one."""
    settings = {}
    published_keys = []
    if published:
        settings = json.loads(Path(published, "config.json").read_text())
        published_keys = [tensor.key for tensor in peek(published, tensors=True).tensors]
    statements = formers_statements.collect_statements(model_type, settings)
    if not statements:
        raise SystemExit(f"no class of {model_type} has mapping statements")
    class_name = formers_statements.list_model_classes(model_type)[0].__name__
    architectures = settings.get("architectures") or [class_name.removesuffix("Deprecated")]
    return draft_family(model_type, statements, architectures[0], published_keys)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model_type")
    parser.add_argument("--published", help="a Hugging Face folder, for its config and its keys")
    arguments = parser.parse_args()
    formers_statements.stand_in_for_paddlefleet()
    print(draft_from_library(arguments.model_type, arguments.published), end="")


if __name__ == "__main__":
    main()
