"""pp-adapt split, against a plain NumPy statement of the rules and the safetensors library."""

import json
import re
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file, save_file

from pp_adaptor import InputError, peek, split, verify
from tests.support import COMMAND, run, snapshot
from tools.pangu_model import FULL_SIZE, TINY, write_model

SIZES = {"attn_tp_size": 3, "moe_tp_size": 6, "embed_tp_size": 2}
FLAGS = [f"--{name}={size}" for name, size in SIZES.items()]
RANKS = [f"rank_{rank}" for rank in range(6)]
HEADS = TINY["num_attention_heads"]
K = TINY["attention_qk_dim"]
V = TINY["attention_v_dim"]
EXPERTS = range(TINY["num_routed_experts"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), shard_bytes=9000)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def load(folder):
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    return tensors


def split_in_numpy(whole, rank, attn_tp_size, moe_tp_size, embed_tp_size):
    def cut(array, count, axis=0):
        return np.split(array, count, axis)[rank % count]

    def gate_up(stem):
        parts = (whole[f"{stem}.{name}_proj.weight"] for name in ("gate", "up"))
        return np.vstack([cut(part, moe_tp_size) for part in parts])

    def down(stem):
        return cut(whole[f"{stem}.down_proj.weight"], moe_tp_size, 1)

    def cut_unfused(name, array):
        if name in ("q_proj", "q_b_proj"):
            return cut(array, attn_tp_size)
        if name == "o_proj":
            return cut(array, attn_tp_size, axis=1)
        if name in ("embed_tokens", "lm_head"):
            return cut(array, embed_tp_size)
        return array

    parts = {}
    for key, array in whole.items():
        stem, _, name = key.removesuffix(".weight").rpartition(".")
        if key.startswith(f"model.layers.{TINY['num_hidden_layers']}.") or name == "up_proj":
            continue
        if ".experts." in key:
            stem = stem.rpartition(".")[0]
            parts[f"{stem}.group_w1_w3"] = np.stack([gate_up(f"{stem}.{j}") for j in EXPERTS])
            parts[f"{stem}.group_w2"] = np.stack([down(f"{stem}.{j}") for j in EXPERTS])
        elif name == "gate_proj":
            parts[f"{stem}.merge_up_gate_proj.weight"] = gate_up(stem)
        elif name == "down_proj":
            parts[key] = down(stem)
        elif name == "kv_b_proj":
            heads = cut(array.reshape(HEADS, K + V, -1), attn_tp_size)
            parts[f"{stem}.kv_b_proj_w_k"] = heads[:, :K]
            parts[f"{stem}.kv_b_proj_w_v"] = heads[:, K:].swapaxes(1, 2)
        else:
            parts[key] = cut_unfused(name, array)
    return parts


def describe_bits(arrays):
    return {key: (array.dtype, array.shape, array.tobytes()) for key, array in arrays.items()}


def assert_follows_rules(whole, out, sizes=SIZES, world=6):
    assert {path.name for path in out.iterdir()} == {f"rank_{rank}" for rank in range(world)}
    for rank in range(world):
        assert describe_bits(load(out / f"rank_{rank}")) == describe_bits(
            split_in_numpy(whole, rank, **sizes)
        )


def rewrite_model(model, folder, change, **config):
    """Writes a single-file copy of the model, with other tensors or another config."""
    folder.mkdir()
    save_file(change(load(model)), folder / "model.safetensors")
    saved = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | config))
    return folder


@pytest.mark.parametrize("shard_bytes", [None, 9000], ids=["one file", "sharded"])
@pytest.mark.parametrize("query_rank", [None, 9], ids=["plain queries", "query LoRA"])
@pytest.mark.parametrize(("sizes", "world"), [((3, 6, 2), 6), ((2, 1, 1), 4)])
def test_ranks_follow_the_rules(shard_bytes, query_rank, sizes, world, tmp_path, out):
    model = write_model(tmp_path / "m", shard_bytes=shard_bytes, attention_q_lora_dim=query_rank)
    sizes = dict(zip(SIZES, sizes))
    split(model, out, world_size=world, **sizes)
    assert_follows_rules(load(model), out, sizes, world)
    assert verify(model, out)
    assert verify(out)


def test_tensors_that_span_several_tasks_follow_the_rules(tmp_path, out):
    sizes = {"hidden_size": 3, "attention_kv_lora_dim": 40_001, "intermediate_size": 300_006}
    model = write_model(tmp_path / "m", **sizes)
    split(model, out, **SIZES)
    assert_follows_rules(load(model), out)


def test_each_rank_is_a_hugging_face_folder(model, out):
    split(model, out, **SIZES)
    for folder in out.iterdir():
        for name in ("config.json", "tokenizer_config.json", "tokenization_openpangu.py"):
            assert (folder / name).read_bytes() == (model / name).read_bytes()
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        files = folder.glob("*.safetensors")
        assert index["weight_map"] == {key: file.name for file in files for key in load_file(file)}


def load_layer(folder, prefix):
    layer = {}
    for key, array in load(folder).items():
        if key.startswith(prefix):
            layer[key.removeprefix(prefix).removesuffix(".weight")] = array.astype("float64")
    return layer


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


X = np.random.default_rng(0).normal(size=(4, TINY["hidden_size"]))


def queries_and_latents(weights):
    """Returns each head's query and its positional part, the latent, and the positional key."""
    queries = X @ weights["q_a_proj"].T @ weights["q_b_proj"].T
    queries = queries.reshape(len(X), -1, K + TINY["attention_qk_rope_dim"])
    query, query_rope = np.split(queries, [K], -1)
    latents = X @ weights["kv_a_proj_with_mqa"].T
    latent, key_rope = np.split(latents, [TINY["attention_kv_lora_dim"]], -1)
    return query, query_rope, latent, key_rope


def test_partial_attention_outputs_sum_to_the_whole(model, out):
    def whole(weights):
        query, query_rope, latent, key_rope = queries_and_latents(weights)
        key, value = np.split((latent @ weights["kv_b_proj"].T).reshape(len(X), HEADS, -1), [K], -1)
        scores = np.einsum("thk,shk->ths", query, key) + query_rope @ key_rope.T
        return (
            np.einsum("ths,shv->thv", softmax(scores), value).reshape(len(X), -1)
            @ weights["o_proj"].T
        )

    def absorbed(weights):
        query, query_rope, latent, key_rope = queries_and_latents(weights)
        query = np.einsum("thk,hkl->thl", query, weights["kv_b_proj_w_k"])
        mixed = softmax(query @ latent.T + query_rope @ key_rope.T) @ latent
        heads = np.einsum("thl,hlv->thv", mixed, weights["kv_b_proj_w_v"])
        return heads.reshape(len(X), -1) @ weights["o_proj"].T

    split(model, out, **SIZES)
    prefix = "model.layers.1.self_attn."
    for group in (RANKS[:3], RANKS[3:]):
        total = sum(absorbed(load_layer(out / rank, prefix)) for rank in group)
        np.testing.assert_allclose(total, whole(load_layer(model, prefix)), atol=1e-12)


def test_partial_moe_outputs_sum_to_the_whole(model, out):
    def whole(weights):
        def mlp(stem):
            gate, up, down = (weights[f"{stem}.{name}_proj"] for name in ("gate", "up", "down"))
            return swiglu(X @ gate.T, X @ up.T) @ down.T

        shares = softmax(X @ weights["gate"].T)
        return mlp("shared_experts") + sum(shares[:, [j]] * mlp(f"experts.{j}") for j in EXPERTS)

    def partial(weights):
        def mlp(gate_up, down):
            return swiglu(*np.hsplit(X @ gate_up.T, 2)) @ down.T

        shares = softmax(X @ weights["gate"].T)
        routed = map(mlp, weights["experts.group_w1_w3"], weights["experts.group_w2"])
        shared = mlp(
            weights["shared_experts.merge_up_gate_proj"], weights["shared_experts.down_proj"]
        )
        return shared + sum(shares[:, [j]] * output for j, output in enumerate(routed))

    split(model, out, **SIZES)
    prefix = "model.layers.1.mlp."
    total = sum(partial(load_layer(out / rank, prefix)) for rank in RANKS)
    np.testing.assert_allclose(total, whole(load_layer(model, prefix)), atol=1e-12)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_the_dtype_is_kept_unless_another_is_asked_for(dtype, tmp_path, out):
    model = write_model(tmp_path / "m", dtype="float32")
    report = split(model, out, dtype=dtype, cast_all=True, **SIZES)
    kind = ml_dtypes.bfloat16 if dtype else np.float32
    assert_follows_rules({key: array.astype(kind) for key, array in load(model).items()}, out)
    assert json.loads((out / "rank_5/config.json").read_text())["torch_dtype"] == kind.__name__
    assert any("rounded" in line for line in report.losses) == bool(dtype)
    assert verify(model, out)


def test_a_cast_spares_the_routers_as_that_of_adapt_does(tmp_path, out):
    model = write_model(tmp_path / "m", dtype="float32")
    split(model, out, dtype="bfloat16", **SIZES)
    wide = {t.key for t in peek(out, tensors=True).tensors if t.dtype == "float32"}
    assert {key.split(".", 3)[3] for key in wide} == {"mlp.gate.weight"}
    assert verify(model, out)


def runner_file(path, **sizes):
    path.write_text(yaml.safe_dump({"model_name": "pangu", "parallel_config": sizes}))
    return path


def test_the_models_own_flags_work(model, tmp_path, out):
    done = run(
        *("split", "--model_path", model, "--output_path", out, "--world_size", 6),
        *("--origin_yaml_file_path", runner_file(tmp_path / "a.yaml", **dict.fromkeys(SIZES, 1))),
        *("--new_yaml_file_path", runner_file(tmp_path / "b.yaml", **SIZES)),
        *("--node_num", 1, "--node_rank", 0),
    )
    assert done.returncode == 0, done.stderr
    assert_follows_rules(load(model), out)
    assert re.search(r"left out.*model\.layers\.2.*eh_proj", done.stdout + done.stderr)


@pytest.mark.parametrize(
    ("flag", "saved", "message"),
    [
        ("new_yaml_file_path", {"attn_tp_size": 2}, "--attn_tp_size is 3, but .* says 2"),
        ("new_yaml_file_path", {"attn_tp_size": "many"}, "attn_tp_size"),
        ("origin_yaml_file_path", {"moe_tp_size": 2}, "moe_tp_size is 2.*must be whole"),
    ],
)
def test_a_yaml_that_does_not_fit_is_refused(flag, saved, message, model, tmp_path, out):
    with pytest.raises(InputError, match=message):
        split(model, out, **SIZES, **{flag: runner_file(tmp_path / "runner.yaml", **saved)})


@pytest.mark.slow
def test_nodes_share_a_folder_at_once_or_in_any_order(model, tmp_path, out):
    command = [*COMMAND, "split", "--model_path", model, "--output_path", out, *FLAGS]
    nodes = [subprocess.Popen([*command, "--node_num=3", f"--node_rank={n}"]) for n in range(3)]
    assert [node.wait(120) for node in nodes] == [0, 0, 0]
    assert_follows_rules(load(model), out)

    in_turn = tmp_path / "in_turn"
    split(model, in_turn, node_num=3, node_rank=2, **SIZES)
    assert sorted(path.name for path in in_turn.iterdir()) == RANKS[4:]
    report = verify(model, in_turn)
    assert report.ok
    assert any("not checked: rank_0" in line for line in report.notes)
    for node in (0, 1):
        split(model, in_turn, node_num=3, node_rank=node, **SIZES)
    assert snapshot(in_turn) == snapshot(out)


def test_a_finished_rank_is_kept_and_another_splits_is_not_replaced(model, out):
    split(model, out, **SIZES)
    before = snapshot(out)
    assert split(model, out, **SIZES).status == "unchanged"
    with pytest.raises(InputError, match="--overwrite"):
        split(model, out, **SIZES | {"attn_tp_size": 2})
    assert snapshot(out) == before
    split(model, out, overwrite=True, **SIZES | {"attn_tp_size": 2})
    assert_follows_rules(load(model), out, SIZES | {"attn_tp_size": 2})


def test_a_node_does_not_join_ranks_that_were_cut_otherwise(model, out):
    split(model, out, node_num=2, node_rank=0, **SIZES)
    with pytest.raises(InputError, match=r"rank_0 .*attn_tp_size=3"):
        split(model, out, node_num=2, node_rank=1, **SIZES | {"attn_tp_size": 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_tp_size": 4}, "attn_tp_size=4 does not divide the 6 attention heads"),
        (
            {"moe_tp_size": 7},
            r"moe_tp_size=7 does not divide the 18 columns of \S+group_w2, the 18 rows",
        ),
        ({"embed_tp_size": 4}, "embed_tp_size=4 does not divide the 66 rows"),
        ({"world_size": 8}, "--world_size 8 is no multiple of attn_tp_size=3"),
        ({"node_num": 4}, "--node_num 4 does not divide --world_size 6"),
        ({"node_num": 2, "node_rank": 2}, "--node_rank is 2.*--node_num 2"),
        ({"moe_tp_size": None}, "moe_tp_size is not given"),
        ({"family": "llama"}, "llama has no serving rules"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(options, message, model, out):
    with pytest.raises(InputError, match=message):
        split(model, out, **SIZES | options)
    assert not out.exists()


def make_key_remover(text):
    return lambda whole: {key: array for key, array in whole.items() if text not in key}


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (make_key_remover("experts.7.up_proj"), {}, "group_w1_w3 needs 11 experts.*21 of 22"),
        (make_key_remover("0.mlp.up_proj"), {}, "merge_up_gate_proj.weight needs"),
        (make_key_remover("layers.1."), {}, "layers 1 are missing"),
        (lambda whole: whole | {"model.rotary.bias": np.ones(3)}, {}, "covers model.rotary.bias"),
        (dict, {"num_routed_experts": 10}, "needs 10 experts"),
        (dict, {"attention_v_dim": 4}, "does not fit the config's 6 heads"),
        (dict, {"num_attention_heads": None}, "num_attention_heads is None"),
        (dict, {"model_type": "other"}, "no family has the model type other"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(change, config, message, model, tmp_path, out):
    with pytest.raises(InputError, match=message):
        split(rewrite_model(model, tmp_path / "m", change, **config), out, **SIZES)


def test_what_is_left_out_is_listed(model, tmp_path, out):
    source = shutil.copytree(model, tmp_path / "m")
    (source / "README.md").write_text("A model card.")
    report = split(source, out, dry_run=True, **SIZES)
    left_out = [key for key in load(model) if key.startswith("model.layers.2.")]
    [loss] = report.losses
    assert loss.startswith(f"{len(left_out)} tensors")
    assert "model.layers.2" in loss
    for key in left_out:
        assert re.sub(r"\.\d+\.", ".*.", key.removeprefix("model.layers.2.")) in loss
    assert "README.md" in report.notices[0]
    assert not out.exists()


FAMILY = """
name: other
serving:
  layers: net.h
  layer_count: depth
  tensors:
    - {match: [wte], cut: rows, by: embed}
    - {match: [moe.*.w1, moe.*.w3], into: moe.w13, stack: experts, cut: rows, by: moe}
"""


def test_another_models_names_need_only_a_family_file(model, tmp_path, out):
    keys = ["net.wte", *(f"net.h.0.moe.{j}.{w}" for j in range(2) for w in ("w1", "w3"))]
    keys += ["net.h.1.extra"]
    whole = {key: np.arange(12.0).reshape(4, 3) + 20 * n for n, key in enumerate(keys)}
    source = rewrite_model(
        model, tmp_path / "m", lambda _: whole, depth=1, experts=2, model_type="x"
    )
    family = tmp_path / "other.yaml"
    family.write_text(FAMILY)
    report = split(source, out, family=family, **dict.fromkeys(SIZES, 2))
    halves = [whole[key][2:] for key in keys[:5]]
    expected = {"net.wte": halves[0], "net.h.0.moe.w13": np.reshape(halves[1:], (2, 4, 3))}
    assert describe_bits(load(out / "rank_1")) == describe_bits(expected)
    assert "net.h.1: extra" in report.losses[0]
    assert verify(source, out, family=family)


def test_peek_reads_the_rank_folders(model, out):
    split(model, out, **SIZES)
    report = peek(out, filter="w_v")
    assert report.layout == "serving"
    assert report.degrees.items() >= (SIZES | {"ranks": 6}).items()
    assert [(tensor.file, tensor.shape) for tensor in report.tensors[::2]] == [
        (rank, [2, 7, 3]) for rank in RANKS
    ]
    assert peek(out / "rank_3").tensor_count == len(load(out / "rank_3"))


def test_verify_finds_a_flipped_bit(model, out):
    split(model, out, **SIZES)
    key = "model.layers.1.mlp.experts.group_w2"
    [file] = (out / "rank_4").glob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[data.index(load_file(file)[key].tobytes()) + 100] ^= 1
    file.write_bytes(data)
    done = run("verify", model, out)
    assert done.returncode == 1
    assert f"rank_4: {key} differs" in done.stdout + done.stderr


def swap_ranks(out):
    for old, new in [("rank_1", "spare"), ("rank_2", "rank_1"), ("spare", "rank_2")]:
        (out / old).rename(out / new)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: shutil.rmtree(out / "rank_5"), "rank_5 should be here"),
        (lambda out: [shutil.rmtree(out / rank) for rank in RANKS[1:]], "rank_1, .* should be"),
        (lambda out: (out / "rank_2/config.json").unlink(), "rank_2.*config.json"),
        (lambda out: next(out.glob("rank_2/*.safetensors")).write_text(""), "rank_2.*empty"),
        (swap_ranks, "rank_1: .* differs"),
    ],
    ids=["a lost rank", "all but one lost", "a lost config", "a cut file", "swapped ranks"],
)
def test_verify_finds_damage(damage, message, model, out):
    split(model, out, **SIZES)
    assert verify(model, out / "rank_3")
    damage(out)
    assert re.search(message, "\n".join(verify(model, out).differences))


def test_a_dry_run_plans_a_terabyte_from_headers(tmp_path, out):
    sizes = FULL_SIZE | {"num_hidden_layers": 5}
    model = write_model(tmp_path / "m", sparse=True, **sizes)
    report = split(model, out, dry_run=True, world_size=64, **dict.fromkeys(SIZES, 2))
    routed = 2 * 256 * 3 * 2048 * 7680 * 2  # layers × experts × matrices × elements × bytes
    assert 32 * routed < report.bytes < 32 * routed * 1.3
    assert report.status == "planned"
    assert not out.exists()


def test_verify_needs_no_manifest(model, out):
    split(model, out, **SIZES)
    for manifest in out.glob("*/pp-adapt.json"):
        manifest.unlink()
    assert verify(model, out)
    swap_ranks(out)
    assert not verify(model, out)
