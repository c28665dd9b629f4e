"""Puts one bug at a time into the converter. verify runs with the same bug, and must disagree."""

import pytest
from msgspec.structs import replace

import pp_adaptor
from pp_adaptor.changes import optimizer_state, precision, vocabulary
from pp_adaptor.changes import transformers_config as config
from pp_adaptor.changes import transformers_export as export
from pp_adaptor.conventions import fused
from pp_adaptor.evidence import counter, numbering
from pp_adaptor.families.splits import Split
from pp_adaptor.layouts.common import rank_writer
from pp_adaptor.model.model import MASTER, WEIGHT, Optimizer
from pp_adaptor.model.tensor import FlatRange, Tensor, concatenate
from pp_adaptor.segment import stages, ties
from tests.support import SAMPLES

GPT = SAMPLES / "gpt_pp4"
MIXED = SAMPLES / "gpt_bf16_pp2_sharding2"
LLAMA = SAMPLES / "llama_mp2_pp2"
TRAINER = SAMPLES / "trainer/llama_single"
EXPORT = dict(dst_layout="huggingface")


def rolled(tensor, axis=0):
    length = tensor.shape[axis]
    return concatenate([tensor.slice(axis, 1, length), tensor.slice(axis, 0, 1)], axis)


def square_weights_not_transposed(turned):
    def buggy(model, *rest):
        before = dict(model.parameters())
        is_square = {key: len(set(p.shape)) == 1 for key, p in before.items()}
        return turned(model, *rest).map_parameters(
            lambda key, p: before[key] if is_square[key] else p
        )

    return buggy


def gate_and_up_scrambled(_):
    return lambda *_: (1,)


def vocabulary_shifted(resized):
    def shifted(key, parameter):
        return parameter.map_tensors(rolled) if "word_embeddings" in key else parameter

    return lambda *given: resized(*given).map_parameters(shifted)


def cast_to_zeros(cast_parameter):
    def buggy(parameter, dtype):
        cast = cast_parameter(parameter, dtype)
        return replace(cast, state=cast.state | {WEIGHT: (Tensor(dtype, cast.shape),)})

    return buggy


def masters_rounded(cast_parameter):
    return lambda p, dtype: cast_parameter(
        replace(p, state={role: value for role, value in p.state.items() if role != MASTER}), dtype
    )


def ranks_in_reverse(apart):
    return lambda *given: apart(*given)[::-1]


def joined_in_reverse(together):
    return lambda self, ranks, *rest: together(self, ranks[::-1], *rest)


def heads_fused_as_thirds(unfuse):
    return lambda tensor, _, *rest: unfuse(tensor, "thirds", *rest)


def names_not_renumbered(_):
    return lambda name, _: name


def names_one_too_far(step):
    return lambda *given: step(*given) + 1


def state_on_the_next_rank(shares):
    def buggy(parameters, degree, plan):
        true_shares = shares(parameters, degree, plan)
        return [
            {(rank + 1) % degree: part for rank, part in share.items()} for share in true_shares
        ]

    return buggy


def slices_start_late(_):
    return lambda tensor, start, stop: FlatRange(tensor, start + 1, stop + 1)


def moments_swapped(select_arrays):
    swapped = {"moment1_0": "moment2_0", "moment2_0": "moment1_0"}
    return lambda *given: {swapped.get(r, r): array for r, array in select_arrays(*given).items()}


def unused_copy_kept(_):
    return lambda key, first, later, *_: replace(first, state=first.state | later.state)


def two_blocks_swapped(on_stages):
    def buggy(model, job):
        layers = list(on_stages(model, job).layers)
        first, second = layers[1:3]
        for place, layer, other in ((1, first, second), (2, second, first)):
            pairs = zip(layer.parameters, other.parameters)
            layers[place] = layer.replace_parameters(replace(p, state=q.state) for p, q in pairs)
        return model.replace_layers(layers)

    return buggy


def scheduler_lost(with_unused_state):
    return lambda *given: replace(with_unused_state(*given), optimizer=Optimizer())


def rope_theta_lost(exported):
    return lambda *given: exported(*given) | {"rope_theta": 1.0}


BUGS = [
    (square_weights_not_transposed, export, "transpose_linear_weights", TRAINER, EXPORT),
    (gate_and_up_scrambled, fused, "find_split_widths", LLAMA, dict(dst_mp=1)),
    (vocabulary_shifted, vocabulary, "resize_vocabulary", GPT, dict(dst_vocab_size=64)),
    (cast_to_zeros, precision, "cast_parameter", GPT, dict(dtype="bfloat16")),
    (masters_rounded, precision, "cast_parameter", MIXED, dict(dtype="float32")),
    (ranks_in_reverse, Split, "split_over_ranks", GPT, dict(dst_mp=2)),
    (joined_in_reverse, Split, "join_rank_parts", LLAMA, dict(dst_mp=1)),
    (heads_fused_as_thirds, fused, "unfuse", GPT, dict(rules="unfuse.yaml", num_heads=8)),
    (names_not_renumbered, numbering, "shift_tensor_name", MIXED, dict(dst_pp=4)),
    (names_one_too_far, counter.NameCounter, "_predict_step", MIXED, dict(dst_pp=1)),
    (state_on_the_next_rank, rank_writer, "assign_state_shares", GPT, dict(dst_sharding=2)),
    (slices_start_late, rank_writer, "FlatRange", MIXED, dict(dst_sharding_kind="v2")),
    (moments_swapped, rank_writer, "_select_rank_arrays", GPT, dict(dst_pp=2)),
    (unused_copy_kept, ties, "choose_trained_copy", GPT, dict(dst_pp=1)),
    (two_blocks_swapped, stages, "_place_on_stages", GPT, dict(dst_pp=2)),
    (scheduler_lost, optimizer_state, "add_slots_for_sharding", GPT, dict(dst_sharding=2)),
    (rope_theta_lost, config, "export_config", TRAINER, EXPORT),
]


@pytest.mark.parametrize(
    ("bug", "owner", "name", "source", "flags"), BUGS, ids=[bug[0].__name__ for bug in BUGS]
)
def test_verify_catches(bug, owner, name, source, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unfuse.yaml").write_text(
        "rules: [{unfuse: qkv_proj, into: [q_proj, k_proj, v_proj], layout: by_head}]"
    )
    hints = {"num_heads": flags.get("num_heads")}
    pp_adaptor.adapt(source, "right", workers=1, **flags)
    assert pp_adaptor.verify(source, "right", **hints).differences == []
    monkeypatch.setattr(owner, name, bug(getattr(owner, name)))
    pp_adaptor.adapt(source, "wrong", workers=1, **flags)
    assert pp_adaptor.verify(source, "wrong", **hints).differences
