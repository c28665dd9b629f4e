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
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

Shape = tuple[int, ...]
Config = dict[str, Any]


class ElementType(NamedTuple):
    safetensors_name: str
    numpy_type: np.dtype[Any]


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
    "bfloat16": ElementType("BF16", np.dtype(ml_dtypes.bfloat16)),
    "float16": ElementType("F16", np.dtype("float16")),
    "float32": ElementType("F32", np.dtype("float32")),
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
    """Writes the model, with `sizes` in the place of TINY's, and returns its folder.

    `sparse` leaves holes for the values. Without `shard_bytes` there is one file and no index.
    """
    unknown_sizes = sizes.keys() - TINY.keys()
    if unknown_sizes:
        raise TypeError(f"unknown sizes: {sorted(unknown_sizes)}")
    folder = Path(folder)
    config = TINY | sizes
    folder.mkdir(parents=True, exist_ok=True)
    shapes = {f"{name}.weight": shape for name, shape in _list_shapes(config)}
    if shard_bytes is None:
        _write_file(folder / "model.safetensors", shapes, dtype, sparse)
    else:
        shards = _group_into_shards(shapes, shard_bytes // _item_size(dtype))
        _write_shards(folder, shards, dtype, sparse)
    config |= {"model_type": "pangu_ultra_moe", "torch_dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PanguUltraMoETokenizer"}')
    (folder / "tokenization_openpangu.py").write_text("# A stand-in.\n")
    return folder


def _list_shapes(config: Config) -> Iterator[tuple[str, Shape]]:
    hidden = config["hidden_size"]
    vocabulary = config["vocab_size"]
    yield "model.embed_tokens", (vocabulary, hidden)
    for layer in range(config["num_hidden_layers"] + config["num_mtp_layers"]):
        yield from _add_prefix(f"model.layers.{layer}", _list_layer_shapes(config, layer))
    yield "model.norm", (hidden,)
    yield "lm_head", (vocabulary, hidden)


def _add_prefix(prefix: str, shapes: Iterator[tuple[str, Shape]]) -> Iterator[tuple[str, Shape]]:
    return ((f"{prefix}.{name}", shape) for name, shape in shapes)


def _list_layer_shapes(config: Config, layer: int) -> Iterator[tuple[str, Shape]]:
    hidden = config["hidden_size"]
    experts = config["num_routed_experts"]
    for norm in ("input", "post_attention", "pre_mlp", "post_mlp"):
        yield f"{norm}_layernorm", (hidden,)
    yield from _add_prefix("self_attn", _list_attention_shapes(config))
    if layer >= config["num_hidden_layers"]:  # multi-token prediction
        yield "eh_proj", (hidden, 2 * hidden)
    if layer < config["num_dense_layers"]:
        yield from _add_prefix("mlp", _list_mlp_shapes(hidden, config["intermediate_size"]))
        return
    width = config["moe_intermediate_size"]
    yield "mlp.gate", (experts, hidden)
    yield from _add_prefix(
        "mlp.shared_experts", _list_mlp_shapes(hidden, width * config["num_shared_experts"])
    )
    for expert in range(experts):
        yield from _add_prefix(f"mlp.experts.{expert}", _list_mlp_shapes(hidden, width))


def _list_attention_shapes(config: Config) -> Iterator[tuple[str, Shape]]:
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    q_rank = config["attention_q_lora_dim"]
    kv_rank = config["attention_kv_lora_dim"]
    key = config["attention_qk_dim"]
    rope = config["attention_qk_rope_dim"]
    value = config["attention_v_dim"]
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


def _list_mlp_shapes(hidden: int, width: int) -> Iterator[tuple[str, Shape]]:
    yield "gate_proj", (width, hidden)
    yield "up_proj", (width, hidden)
    yield "down_proj", (hidden, width)


def _item_size(dtype: str) -> int:
    return int(TYPES[dtype].numpy_type.itemsize)


def _group_into_shards(shapes: dict[str, Shape], most_elements: int) -> list[dict[str, Shape]]:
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
    size = 0
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_file(folder / name, shard, dtype, sparse)
        weight_map |= dict.fromkeys(shard, name)
        size += sum(prod(shape) for shape in shard.values()) * _item_size(dtype)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_file(path: Path, shapes: dict[str, Shape], dtype: str, sparse: bool) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    type_name = TYPES[dtype].safetensors_name
    end = 0
    for key, shape in shapes.items():
        start = end
        end += prod(shape) * _item_size(dtype)
        header[key] = {"dtype": type_name, "shape": shape, "data_offsets": (start, end)}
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
    """Writes values that are drawn from the key, so that sharding does not change them."""
    random = np.random.default_rng(zlib.crc32(key.encode()))
    for start in range(0, count, BLOCK_ELEMENTS):
        block = random.random(min(BLOCK_ELEMENTS, count - start), np.float32) - 0.5
        file.write(block.astype(TYPES[dtype].numpy_type).tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("sizes", nargs="*", metavar="KEY=NUMBER")
    parser.add_argument("--full-size", action="store_true", help="1.5 TB, unless it is sparse")
    parser.add_argument("--sparse", action="store_true", help="headers and holes only")
    args = parser.parse_intermixed_args()
    sizes = dict(FULL_SIZE) if args.full_size else dict(TINY)
    for setting in args.sizes:
        key, number = setting.split("=")
        sizes[key] = json.loads(number)
    write_model(args.folder, args.sparse, **sizes)


if __name__ == "__main__":
    main()
