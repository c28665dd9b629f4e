"""Builds PaddleFormers' models on CPUs, without PaddleFleet, and saves them as the library does."""

import importlib
import json
import shutil
import sys
import tempfile
import warnings
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddleformers.transformers.auto.configuration import CONFIG_MAPPING

import pp_adaptor
from pp_adaptor.families.catalog import load_family, load_libraries
from pp_adaptor.live.runner.paddle_libraries import replace_gpu_modules
from pp_adaptor.live.runner.paddle_workarounds import applying_workarounds
from tests.peers.token_ids import TOKEN_IDS

# PaddleFleet cannot be installed here. The modules import it, but their own classes never call it.
replace_gpu_modules(load_libraries()["paddleformers"].model_classes.gpu_modules)
# A job with ep refuses to build its experts without DeepEP, though it sends no token here.
sys.modules["paddlefleet_ops"] = sys.modules["paddlefleet_ops.deep_ep"] = mock.MagicMock()

from paddleformers.peft import LoRAConfig, LoRAModel  # noqa: E402

# Otherwise each forked rank would import the layers that all models are made of.
importlib.import_module("paddleformers.transformers.qwen3.modeling")

CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLMDeprecated",
    "qwen2_moe": "Qwen2MoeForCausalLMDeprecated",
    "qwen3": "Qwen3ForCausalLMDeprecated",
    "qwen3_moe": "Qwen3MoeForCausalLMDeprecated",
    "qwen3_next": "Qwen3NextForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLMDeprecated",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "kimi_k2": "KimiK2ForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "glm_moe_dsa": "GlmMoeDsaForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "ernie4_5": "Ernie4_5ForCausalLM",
    "ernie4_5_moe": "Ernie4_5_MoeForCausalLM",
    "qwen2_5_vl": "Qwen2_5_VLForConditionalGeneration",
    "paddleocr_vl": "PaddleOCRVLForConditionalGeneration",
}
FLEETS_TABLE = "model.embedding.embed_tokens.weight"
ON_A_CPU = dict(fuse_rms_norm=False, _attn_implementation="eager", moe_group="dummy")


def model_class(model_type, name=None):
    module = importlib.import_module(f"paddleformers.transformers.{model_type}.modeling")
    return getattr(module, name or CLASSES[model_type])


def config_for(settings, **changes):
    settings = settings | ON_A_CPU | changes
    if settings["model_type"] == "qwen3_next":  # Its eager attention has no causal mask.
        settings["_attn_implementation"] = "sdpa"
    config = CONFIG_MAPPING[settings["model_type"]](**settings)
    for key, value in changes.items():  # As its workflows do, which reaches a nested config too.
        setattr(config, key, value)
    return config


def build(settings, **changes):
    name = CLASSES[settings["model_type"]]
    if changes.get("pipeline_model_parallel_size", 1) > 1:
        name = name.replace("CausalLM", "CausalLMPipe")
    return model_class(settings["model_type"], name)(config_for(settings, **changes))


def randomise(model, seed):
    """Values are exact in bfloat16. Tensor ranks draw alike, as their replicas must be equal."""
    for key, parameter in model.named_parameters():
        rng = np.random.default_rng([seed, zlib.crc32(key.encode())])
        centre = 1.0 if "norm" in key else 0.0
        values = paddle.to_tensor(rng.normal(centre, 0.15, parameter.shape), "float32")
        parameter.set_value(values.astype("bfloat16").astype(parameter.dtype))


def _read_settings(folder):
    return json.loads(Path(folder, "config.json").read_text())


def _join_tensor_ranks():
    if dist.get_world_size() > 1:
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = dict(dp_degree=1, mp_degree=dist.get_world_size(), pp_degree=1)
        fleet.init(is_collective=True, strategy=strategy)
    return dict(
        tensor_model_parallel_size=dist.get_world_size(), tensor_parallel_rank=dist.get_rank()
    )


def _load_and_save(state, statements, published, out):
    dist.load_state_dict(state, str(published), aoa_config=statements, safetensors=True)
    dist.save_state_dict(state, str(Path(out, "model_state")))


def own_import(published, config_folder, out):
    """Loads a Hugging Face folder by the model's own statements, and saves this rank's part."""
    model = build(_read_settings(config_folder), **_join_tensor_ranks())
    _load_and_save(model.sharded_state_dict(), model._gen_aoa_config(model.config), published, out)


def fleet_import(published, like, out):
    """Does as own_import for PaddleFleet's build, with blank tensors in the boxes of `like`."""
    settings = _read_settings(like)
    rank = dist.get_rank()
    config = config_for(settings, **_join_tensor_ranks())
    name = CLASSES[settings["model_type"]].removesuffix("Deprecated")
    metadata = paddle.load(str(Path(like, "model_state", "0.metadata")))
    state = {}
    for key, boxes in metadata.state_dict_metadata.items():
        box = boxes[rank % len(boxes)]
        blank = paddle.zeros(box.local_shape, box.dtype)
        state[key] = dist.ShardedWeight(
            key, blank, tuple(box.local_shape), tuple(box.global_shape), tuple(box.global_offset)
        )
    if config.tie_word_embeddings:
        state["model.lm_head.weight"].local_tensor = state[FLEETS_TABLE].local_tensor
    config.multi_latent_attention = "kv_lora_rank" in settings  # as the model's __new__ sets it
    statements = model_class(settings["model_type"], name)._gen_aoa_config(config)
    # Some statements take for granted that the model is bfloat16, and this one is float32.
    lines = [line.replace(", dtype='bfloat16'", "") for line in statements["aoa_statements"]]
    _load_and_save(state, {"aoa_statements": lines}, published, out)


def _load_model(folder):
    model = build(_read_settings(folder), tensor_parallel_output=False, **_join_tensor_ranks())
    state = model.sharded_state_dict()
    saved = paddle.load(str(Path(folder, "model_state", "0.metadata"))).state_dict_metadata
    unmatched_keys = state.keys() ^ saved.keys()
    if unmatched_keys:  # The loader only warns of these.
        raise ValueError(f"the model and the files differ in {sorted(unmatched_keys)}")
    dist.load_state_dict(state, str(Path(folder, "model_state")))
    return model


def _save_logits(model, out):
    model.eval()
    for sublayer in model.sublayers():
        if hasattr(sublayer, "config"):  # A nested config may have kept the GPU kernel's default.
            sublayer.config.fuse_rms_norm = False
    workarounds = load_family(type(model.config).model_type, "paddleformers").build.run_workarounds
    with paddle.no_grad(), applying_workarounds(workarounds, model):
        np.save(out, model(input_ids=paddle.to_tensor(TOKEN_IDS), return_dict=True).logits.numpy())


def logits(folder, out):
    _save_logits(_load_model(folder), out)


def resumed_logits(checkpoint, config_folder, out):
    """Builds the library's model, and has `resume` fill it. Returns what it warned of."""
    settings = _read_settings(config_folder)
    model = build(settings, tensor_parallel_output=False, **_join_tensor_ranks())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pp_adaptor.resume(model, None, checkpoint)
    _save_logits(model, out)
    return [str(warning.message) for warning in caught if "pp-adapt" in str(warning.message)]


def resumed_lora_logits(base, adapter, config_folder, settings, out):
    """Has `resume` fill a LoRAModel with a base, and then with an adapter."""
    ranks = _join_tensor_ranks()
    model = build(_read_settings(config_folder), tensor_parallel_output=False, **ranks)
    model = LoRAModel(model, LoRAConfig(dtype="float32", **settings))
    pp_adaptor.resume(model, None, base)
    pp_adaptor.resume(model, None, adapter)
    _save_logits(model, out)


def adapt(folder, settings, out):
    """Saves a random LoRA in each of the library's ways, and its logits."""
    tp = dist.get_world_size()
    lora_tp = tp if tp > 1 else -1
    settings = dict(settings, dtype="float32", tensor_model_parallel_size=lora_tp)
    model = LoRAModel(_load_model(folder), LoRAConfig(**settings))
    model.mark_only_lora_as_trainable()
    for key, parameter in model.named_parameters():
        if not parameter.stop_gradient:
            # The ranks draw a replicated tensor alike.
            rank = dist.get_rank() if parameter.is_distributed else 0
            rng = np.random.default_rng([rank, zlib.crc32(key.encode())])
            parameter.set_value(rng.normal(0, 0.1, parameter.shape).astype("float32"))
    _save_logits(model, f"{out}.npy")
    model.save_pretrained(f"{out}/export")
    variant = f"tp{dist.get_rank():02d}" if tp > 1 else None
    model.save_pretrained(f"{out}/ranks", save_checkpoint_format="sharding_io", variant=variant)
    dist.save_state_dict(model.sharded_state_dict(), f"{out}/training/model_state")


def adapted_logits(folder, adapter, out):
    _save_logits(LoRAModel.from_pretrained(_load_model(folder), str(scratch_copy(adapter))), out)


def scratch_copy(folder):
    """Returns a copy of a Hugging Face folder, since loading one leaves a file in it."""
    return shutil.copytree(folder, Path(tempfile.mkdtemp(dir=Path(folder).parent), "copy"))
