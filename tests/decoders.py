"""Tiny decoders as NumPy arrays, in transformers' form and in Paddle's."""

import json

import ml_dtypes  # noqa: F401 (lets NumPy, and so safetensors, spell bfloat16)
import numpy as np
from safetensors.numpy import save_file

HIDDEN = 20
WIDTH = 24
VOCABULARY = 28
HEADS = 4
KV_HEADS = 2
HEAD = 8


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def config(model_type="llama", **changes):
    sizes = dict(hidden_size=HIDDEN, intermediate_size=WIDTH, vocab_size=VOCABULARY, head_dim=HEAD)
    counts = dict(num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, num_hidden_layers=2)
    return dict(model_type=model_type, tie_word_embeddings=False) | sizes | counts | changes


def published(layers=2, dtype="float32"):
    """Returns a Llama's or an ERNIE 4.5's weights, as transformers has them."""
    block = {
        "self_attn.q_proj": (HEADS * HEAD, HIDDEN),
        "self_attn.k_proj": (KV_HEADS * HEAD, HIDDEN),
        "self_attn.v_proj": (KV_HEADS * HEAD, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * HEAD),
        "mlp.gate_proj": (WIDTH, HIDDEN),
        "mlp.up_proj": (WIDTH, HIDDEN),
        "mlp.down_proj": (HIDDEN, WIDTH),
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
    }
    shapes = {"model.embed_tokens": (VOCABULARY, HIDDEN)}
    for number in range(layers):
        for key, shape in block.items():
            shapes[f"model.layers.{number}.{key}"] = shape
    shapes |= {"model.norm": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN)}
    return {
        f"{key}.weight": noise(*shape, seed=seed).astype(dtype)
        for seed, (key, shape) in enumerate(shapes.items())
    }


def side_by_side(*parts):
    return np.concatenate(parts, -1)


def by_kv_group(*parts):
    """Joins q, k and v so that the heads of each key-value group lie together."""
    pieces = []
    for group in zip(*(np.split(part, KV_HEADS, -1) for part in parts)):
        pieces.extend(group)
    return side_by_side(*pieces)


def _transpose_linears(weights, includes_head):
    transposed = dict(weights)
    for key, array in weights.items():
        if key.endswith("_proj.weight") or (includes_head and key.endswith("lm_head.weight")):
            transposed[key] = array.T
    return transposed


def fused(weights, join_qkv, root="model"):
    """Returns the weights as Paddle's ERNIE 4.5 has them. The root `ernie` transposes the head."""
    plain = _transpose_linears(weights, includes_head=root == "ernie")
    built = {}
    for key, array in plain.items():
        if "q_proj" in key:
            others = (plain[key.replace("q_proj", name)] for name in ("k_proj", "v_proj"))
            built[key.replace("q_proj", "qkv_proj")] = join_qkv(array, *others)
        elif "gate_proj" in key:
            up = plain[key.replace("gate_proj", "up_proj")]
            built[key.replace("gate_proj", "up_gate_proj")] = side_by_side(array, up)
        elif not any(name in key for name in ("k_proj", "v_proj", "up_proj")):
            built[key] = array
    return {key.replace("model.", f"{root}."): array for key, array in built.items()}


def save_folder(folder, weights, settings, saved_by="pt"):
    """Writes a Hugging Face folder. Saved by `np`, it is a unified checkpoint."""
    folder.mkdir(parents=True)
    name = "model-00001-of-00001.safetensors"
    arrays = {key: np.ascontiguousarray(array) for key, array in weights.items()}
    save_file(arrays, folder / name, {"format": saved_by})
    index = {"weight_map": dict.fromkeys(weights, name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(settings))
    return folder
