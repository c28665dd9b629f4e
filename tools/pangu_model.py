"""Writes a Hugging Face folder with openPangu-Ultra-MoE's tensors, of any size and random values.

    python -m tools.pangu_model FOLDER [--full-size] [--sparse] [hidden_size=512 ...]

It shares no code with pp_adaptor, whose tests and benchmark it feeds.
"""

import argparse
import json
import zlib
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]
Config = dict[str, Any]

FULL_SIZE: Config = {
    "hidden_size": 7680,
    "num_hidden_layers": 61,
    "num_dense_layers": 3,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_routed_experts": 256,
    "num_shared_experts": 1,
    "num_attention_heads": 128,
    "attention_q_lora_dim": 1536,
    "attention_kv_lora_dim": 512,
    "attention_qk_dim": 128,
    "attention_qk_rope_dim": 64,
    "attention_v_dim": 128,
    "vocab_size": 153600,
    "num_mtp_layers": 1,
}
# Few sizes are equal, so that a cut along the wrong axis shows. Experts pass 10, to show order.
TINY: Config = {
    "hidden_size": 13,
    "num_hidden_layers": 2,
    "num_dense_layers": 1,
    "intermediate_size": 42,
    "moe_intermediate_size": 18,
    "num_routed_experts": 11,
    "num_shared_experts": 2,
    "num_attention_heads": 6,
    "attention_q_lora_dim": 9,
    "attention_kv_lora_dim": 7,
    "attention_qk_dim": 5,
    "attention_qk_rope_dim": 2,
    "attention_v_dim": 3,
    "vocab_size": 66,
    "num_mtp_layers": 1,
}
TYPES = {
    "bfloat16": ("BF16", np.dtype(ml_dtypes.bfloat16)),
    "float16": ("F16", np.dtype("float16")),
    "float32": ("F32", np.dtype("float32")),
}
BLOCK_ELEMENTS = 1 << 22


def write_model(
    folder: str | Path,
    sparse: bool = False,
    *,
    dtype: str = "bfloat16",
    shard_bytes: int | None = 5 * 10**9,
    **sizes: int | None,
) -> Path:
    """`sizes` override TINY's. `sparse` leaves holes for values. No `shard_bytes`, no index."""
    if unknown := sizes.keys() - TINY.keys():
        raise TypeError(f"unknown sizes: {sorted(unknown)}")
    folder, config = Path(folder), TINY | sizes
    folder.mkdir(parents=True, exist_ok=True)
    shapes = {f"{name}.weight": shape for name, shape in _shapes(config)}
    if shard_bytes is None:
        _write_file(folder / "model.safetensors", shapes, dtype, sparse)
    else:
        _write_shards(folder, _sharded(shapes, shard_bytes // _item_size(dtype)), dtype, sparse)
    config |= {"model_type": "pangu_ultra_moe", "torch_dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PanguUltraMoETokenizer"}')
    (folder / "tokenization_openpangu.py").write_text("# A stand-in.\n")
    return folder


def _shapes(config: Config) -> Iterator[tuple[str, Shape]]:
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    yield "model.embed_tokens", (vocabulary, hidden)
    for layer in range(config["num_hidden_layers"] + config["num_mtp_layers"]):
        yield from _under(f"model.layers.{layer}", _layer(config, layer))
    yield "model.norm", (hidden,)
    yield "lm_head", (vocabulary, hidden)


def _under(prefix: str, shapes: Iterator[tuple[str, Shape]]) -> Iterator[tuple[str, Shape]]:
    return ((f"{prefix}.{name}", shape) for name, shape in shapes)


def _layer(config: Config, layer: int) -> Iterator[tuple[str, Shape]]:
    hidden, experts = config["hidden_size"], config["num_routed_experts"]
    for norm in ("input", "post_attention", "pre_mlp", "post_mlp"):
        yield f"{norm}_layernorm", (hidden,)
    yield from _under("self_attn", _attention(config))
    if layer >= config["num_hidden_layers"]:  # multi-token prediction
        yield "eh_proj", (hidden, 2 * hidden)
    if layer < config["num_dense_layers"]:
        yield from _under("mlp", _mlp(hidden, config["intermediate_size"]))
        return
    width = config["moe_intermediate_size"]
    yield "mlp.gate", (experts, hidden)
    yield from _under("mlp.shared_experts", _mlp(hidden, width * config["num_shared_experts"]))
    for expert in range(experts):
        yield from _under(f"mlp.experts.{expert}", _mlp(hidden, width))


def _attention(config: Config) -> Iterator[tuple[str, Shape]]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    q_rank, kv_rank, key, rope, value = (
        config[f"attention_{size}_dim"] for size in ("q_lora", "kv_lora", "qk", "qk_rope", "v")
    )
    if q_rank is None:
        yield "q_proj", (heads * (key + rope), hidden)
    else:
        yield "q_a_proj", (q_rank, hidden)
        yield "q_a_layernorm", (q_rank,)
        yield "q_b_proj", (heads * (key + rope), q_rank)
    yield "kv_a_proj_with_mqa", (kv_rank + rope, hidden)
    yield "kv_a_layernorm", (kv_rank,)
    yield "kv_b_proj", (heads * (key + value), kv_rank)
    yield "o_proj", (hidden, heads * value)


def _mlp(hidden: int, width: int) -> Iterator[tuple[str, Shape]]:
    yield "gate_proj", (width, hidden)
    yield "up_proj", (width, hidden)
    yield "down_proj", (hidden, width)


def _item_size(dtype: str) -> int:
    return int(TYPES[dtype][1].itemsize)


def _sharded(shapes: dict[str, Shape], most_elements: int) -> list[dict[str, Shape]]:
    shards: list[dict[str, Shape]] = [{}]
    filled = 0
    for key, shape in shapes.items():
        if filled and filled + prod(shape) > most_elements:
            shards.append({})
            filled = 0
        shards[-1][key] = shape
        filled += prod(shape)
    return shards


def _write_shards(folder: Path, shards: list[dict[str, Shape]], dtype: str, sparse: bool) -> None:
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_file(folder / name, shard, dtype, sparse)
        weight_map |= dict.fromkeys(shard, name)
    size = sum(prod(shape) for shard in shards for shape in shard.values()) * _item_size(dtype)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_file(path: Path, shapes: dict[str, Shape], dtype: str, sparse: bool) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, shape in shapes.items():
        start, end = end, end + prod(shape) * _item_size(dtype)
        header[key] = {"dtype": TYPES[dtype][0], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        if sparse:
            file.truncate(file.tell() + end)
            return
        for key, shape in shapes.items():
            _write_values(file, key, prod(shape), dtype)


def _write_values(file: BinaryIO, key: str, count: int, dtype: str) -> None:
    """Drawn from the key, so that they do not depend on how the files are sharded."""
    random = np.random.default_rng(zlib.crc32(key.encode()))
    for start in range(0, count, BLOCK_ELEMENTS):
        block = random.random(min(BLOCK_ELEMENTS, count - start), np.float32) - 0.5
        file.write(block.astype(TYPES[dtype][1]).tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", nargs="*", metavar="KEY=NUMBER")
    parser.add_argument("--full-size", action="store_true", help="1.5 TB, unless it is sparse")
    parser.add_argument("--sparse", action="store_true", help="headers and holes only")
    given = parser.parse_intermixed_args()
    told: Config = {key: json.loads(n) for key, n in (size.split("=") for size in given.sizes)}
    write_model(given.folder, given.sparse, **(FULL_SIZE if given.full_size else TINY) | told)


if __name__ == "__main__":
    main()
