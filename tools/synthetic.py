"""Writes large checkpoints for the benchmark: noise, or holes where only headers matter."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from pp_adaptor.conventions.sharding import assign_state_shares
from pp_adaptor.formats.json_file import lay_out_json_file
from pp_adaptor.formats.output import OutputFile
from pp_adaptor.formats.paddle_file import NamedArray, lay_out_state_dict_file
from pp_adaptor.formats.pickle_objects import Instance
from pp_adaptor.formats.pickle_writer import dump_pickle, lay_out_pickle
from pp_adaptor.formats.safetensors import lay_out_safetensors_file
from pp_adaptor.layouts.common.optimizer_file import lay_out_optimizer_file
from pp_adaptor.model.model import MASTER, WEIGHT, Parameter
from pp_adaptor.model.sharding import ShardingV1
from pp_adaptor.model.tensor import InMemory, Tensor

# Small positive numbers, whether they are read as bfloat16 or as float32. No byte is a float8 NaN.
NOISE = (2 * np.random.default_rng(0).integers(0x1800, 0x1F80, 1 << 22, "uint16")).tobytes()
METADATA = "paddle.distributed.flex_checkpoint.dcp.metadata"


def write(root: Path, file: OutputFile, sparse: bool = False) -> None:
    (root / file.path).parent.mkdir(parents=True, exist_ok=True)
    with open(root / file.path, "wb") as out:
        for part in file.parts:
            if isinstance(part, bytes):
                out.write(part)
            elif sparse:
                out.seek(part.nbytes, 1)
            else:
                for start in range(0, part.nbytes, len(NOISE)):
                    out.write(memoryview(NOISE)[: part.nbytes - start])
        out.truncate()  # A hole at the end would otherwise be left out.


@dataclass(frozen=True)
class Gpt:
    """A fleet checkpoint in bfloat16, with master weights and AdamW. As it stands, 5.7 GB."""

    layers: int = 24
    hidden: int = 1024
    vocabulary: int = 50304
    pp: int = 4
    mp: int = 1
    sharding: int = 1

    def write(self, root: Path, sparse: bool = False) -> None:
        scheduler = {"LR_Scheduler": dump_pickle({"last_epoch": 9, "last_lr": 1e-4})}
        meta = lay_out_pickle({"epoch": 0, "step": 9, "cuda_rng_state": -1})
        for stage in range(self.pp):
            parameters = [_make_trained_parameter(*described) for described in self._stage(stage)]
            weights = {f"_layers.{p.key}": NamedArray(p.name, p.main_tensor) for p in parameters}
            owners = list(
                zip(parameters, assign_state_shares(parameters, self.sharding, ShardingV1()))
            )
            for mp, rank in product(range(self.mp), range(self.sharding)):
                folder = f"mp_{mp:02d}_sharding_{rank:02d}_pp_{stage:02d}/"
                owned = [p for p, share in owners if rank in share]
                state = [(p.name, {role: v[0] for role, v in p.state.items()}) for p in owned]
                write(root, lay_out_state_dict_file(folder + "model.pdparams", weights), sparse)
                write(
                    root,
                    lay_out_optimizer_file(folder + "model_state.pdopt", state, scheduler),
                    sparse,
                )
                write(root, OutputFile(folder + "meta_state.pdopt", meta))

    def _stage(self, stage: int) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        """Yields the key, the tensor name and the shape of each parameter of a stage."""
        hidden = self.hidden
        part = self.hidden // self.mp
        count = self.layers // self.pp
        if stage in (0, self.pp - 1):
            rows = self.vocabulary // self.mp
            yield "shared_layers.embed.word_embeddings.weight", "embedding_0.w_0", (rows, hidden)
            yield (
                "shared_layers.embed.position_embeddings.weight",
                "embedding_1.w_0",
                (1024, hidden),
            )
        linears = {
            "self_attn.qkv_proj": (hidden, 3 * part),
            "self_attn.out_proj": (part, hidden),
            "linear1": (hidden, 4 * part),
            "linear2": (4 * part, hidden),
        }
        for block in range(count):
            index = 1 + stage * count + block
            for n, (key, shape) in enumerate(linears.items()):
                yield from _list_weight_and_bias(f"{index}.{key}", f"linear_{4 * block + n}", shape)
            for n in range(2):
                yield from _list_weight_and_bias(
                    f"{index}.norm{n + 1}", f"layer_norm_{2 * block + n}", (hidden,)
                )
        if stage == self.pp - 1:
            yield from _list_weight_and_bias(
                f"{self.layers + 1}.norm", f"layer_norm_{2 * count}", (hidden,)
            )


def _list_weight_and_bias(
    key: str, name: str, shape: tuple[int, ...]
) -> list[tuple[str, str, tuple[int, ...]]]:
    return [(f"{key}.weight", f"{name}.w_0", shape), (f"{key}.bias", f"{name}.b_0", shape[-1:])]


def _make_trained_parameter(key: str, name: str, shape: tuple[int, ...]) -> Parameter:
    state: dict[str, tuple[Tensor, ...]] = {WEIGHT: (Tensor("bfloat16", shape),)}
    state |= dict.fromkeys((MASTER, "moment1_0", "moment2_0"), (Tensor("float32", shape),))
    for number, beta in enumerate((0.9, 0.999), 1):
        power = InMemory(np.float32(beta**10).tobytes())
        state[f"beta{number}_pow_acc_0"] = (Tensor.from_store(power, 0, "float32", (1,)),)
    return Parameter(key, name, state)


@dataclass(frozen=True)
class Llama:
    """A Hugging Face folder in bfloat16. As it stands, 2.5 GB."""

    layers: int = 25
    hidden: int = 2048
    width: int = 5632
    vocabulary: int = 32000

    def _linears(self) -> Iterator[tuple[str, int, int]]:
        """Yields the key, the rows and the columns of each linear layer."""
        hidden = self.hidden
        width = self.width
        attention = {
            "q": (hidden, hidden),
            "k": (hidden // 8, hidden),
            "v": (hidden // 8, hidden),
            "o": (hidden, hidden),
        }
        shapes = {f"self_attn.{name}": shape for name, shape in attention.items()}
        shapes |= {
            "mlp.gate": (width, hidden),
            "mlp.up": (width, hidden),
            "mlp.down": (hidden, width),
        }
        for layer, (name, shape) in product(range(self.layers), shapes.items()):
            yield f"model.layers.{layer}.{name}_proj", *shape

    def write(self, root: Path, fp8: bool = False) -> None:
        table = Tensor("bfloat16", (self.vocabulary, self.hidden))
        norm = Tensor("bfloat16", (self.hidden,))
        tensors = {
            "model.embed_tokens.weight": table,
            "lm_head.weight": table,
            "model.norm.weight": norm,
        }
        for layer, name in product(range(self.layers), ("input", "post_attention")):
            tensors[f"model.layers.{layer}.{name}_layernorm.weight"] = norm
        dtype = "float8_e4m3fn" if fp8 else "bfloat16"
        for key, rows, columns in self._linears():
            tensors[f"{key}.weight"] = Tensor(dtype, (rows, columns))
            if fp8:
                scale_shape = (rows // 128, columns // 128)
                tensors[f"{key}.weight_scale_inv"] = Tensor("float32", scale_shape)
        config: dict[str, object] = {
            "model_type": "llama",
            "hidden_size": self.hidden,
            "intermediate_size": self.width,
            "vocab_size": self.vocabulary,
            "num_hidden_layers": self.layers,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
        }
        if fp8:
            config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        write(root, lay_out_safetensors_file("model.safetensors", tensors, "pt"))
        write(root, lay_out_json_file("config.json", config))

    def write_adapter(self, root: Path, rank: int = 16, with_patterns: bool = False) -> None:
        """Writes PEFT's adapter for every linear layer. Patterns give each its own rank."""
        tensors = {}
        for key, rows, columns in self._linears():
            tensors[f"base_model.model.{key}.lora_A.weight"] = Tensor("float32", (rank, columns))
            tensors[f"base_model.model.{key}.lora_B.weight"] = Tensor("float32", (rows, rank))
        modules = sorted({key.rpartition(".")[2] for key, *_ in self._linears()})
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": modules}
        if with_patterns:
            config["rank_pattern"] = {key: rank for key, *_ in self._linears()}
            config["alpha_pattern"] = {key: 2 * rank for key, *_ in self._linears()}
        write(root, lay_out_safetensors_file("adapter_model.safetensors", tensors, "pt"))
        write(root, lay_out_json_file("adapter_config.json", config))


DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "vocab_size": 129280,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_nextn_predict_layers": 0,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}


TINY_DEEPSEEK = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "moe_intermediate_size": 8,
    "vocab_size": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 12,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 2,
    "v_head_dim": 4,
    "torch_dtype": "float32",
}


def write_deepseek(root: Path, sparse: bool = True, **changes: Any) -> None:
    """Writes DeepSeek-V3's 45,000 tensors into a Hugging Face file, by default as holes."""
    config: dict[str, Any] = DEEPSEEK_V3 | changes
    hidden = config["hidden_size"]
    table = (config["vocab_size"], hidden)
    shapes = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    shapes["model.norm.weight"] = (hidden,)
    for layer in range(config["num_hidden_layers"]):
        for key, shape in _list_deepseek_block(config, layer):
            shapes[f"model.layers.{layer}.{key}"] = shape
    tensors = {key: Tensor(config["torch_dtype"], shape) for key, shape in shapes.items()}
    write(root, lay_out_safetensors_file("model.safetensors", tensors, "pt"), sparse)
    write(root, lay_out_json_file("config.json", config))


def _list_deepseek_block(config: dict[str, Any], layer: int) -> Iterator[tuple[str, Any]]:
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    query_rank = config["q_lora_rank"]
    latent_rank = config["kv_lora_rank"]
    plain = config["qk_nope_head_dim"]
    rotary = config["qk_rope_head_dim"]
    yield "input_layernorm.weight", (hidden,)
    yield "post_attention_layernorm.weight", (hidden,)
    yield "self_attn.q_a_proj.weight", (query_rank, hidden)
    yield "self_attn.q_a_layernorm.weight", (query_rank,)
    yield "self_attn.q_b_proj.weight", (heads * (plain + rotary), query_rank)
    yield "self_attn.kv_a_proj_with_mqa.weight", (latent_rank + rotary, hidden)
    yield "self_attn.kv_a_layernorm.weight", (latent_rank,)
    yield "self_attn.kv_b_proj.weight", (heads * (plain + config["v_head_dim"]), latent_rank)
    yield "self_attn.o_proj.weight", (hidden, heads * config["v_head_dim"])

    mlps = ["mlp"]
    width = config["intermediate_size"]
    if layer >= config["first_k_dense_replace"]:
        expert_count = config["n_routed_experts"]
        yield "mlp.gate.weight", (expert_count, hidden)
        yield "mlp.gate.e_score_correction_bias", (expert_count,)
        mlps = ["mlp.shared_experts", *(f"mlp.experts.{n}" for n in range(expert_count))]
        width = config["moe_intermediate_size"]
    for mlp in mlps:
        yield f"{mlp}.gate_proj.weight", (width, hidden)
        yield f"{mlp}.up_proj.weight", (width, hidden)
        yield f"{mlp}.down_proj.weight", (hidden, width)


def write_replicated_flex(root: Path, keys: int, replicas: int) -> None:
    """Every rank holds every small tensor, as save_replicas=True has it."""
    tensors = {
        f"layers.{n}.weight": NamedArray(f"linear_{n}.w_0", Tensor("float32", (4,)))
        for n in range(keys)
    }
    place = {"global_offset": (0,), "local_shape": (4,), "is_flattened": False}
    box = Instance(
        METADATA, "LocalTensorMetadata", place | {"dtype": "float32", "global_shape": (4,)}
    )
    storage = {}
    for rank in range(replicas):
        write(root, lay_out_state_dict_file(f"{rank}_0.distcp", tensors))
        for key in tensors:
            index = place | {"tensor_key": key, "flattened_range": None, "replica_id": rank}
            storage[Instance(METADATA, "LocalTensorIndex", index)] = f"{rank}_0.distcp"
    fields = {"state_dict_metadata": {key: [box] for key in tensors}, "storage_metadata": storage}
    write(root, OutputFile("0.metadata", lay_out_pickle(Instance(METADATA, "Metadata", fields))))
