"""Gives a model that transformers has saved the form in which its makers publish it.

PaddleFormers' statements are written for that form. Each function returns the tensors, and edits
the config in place. Blocks for multi-token prediction are added, since transformers builds none.
"""

import re

import numpy as np

LAYERS = "model.language_model.layers"
NOISE = np.random.default_rng(0)


def make_noise(*shape):
    return NOISE.integers(-99, 99, shape).astype("float32")


def imitate_block(tensors, old_prefix, new_prefix):
    return {
        new_prefix + key.removeprefix(old_prefix): make_noise(*array.shape)
        for key, array in tensors.items()
        if key.startswith(old_prefix)
    }


def release_qwen3_vl_moe(tensors, config):
    return {
        key: array.swapaxes(1, 2).copy() if ".experts." in key else array
        for key, array in tensors.items()
    }


def release_qwen3_5_moe(tensors, config):
    text = config["text_config"]
    text |= {"mtp_num_hidden_layers": 1, "attn_output_gate": True}
    hidden = text["hidden_size"]
    tensors |= imitate_block(tensors, f"{LAYERS}.1.", "mtp.layers.0.")
    tensors["mtp.fc.weight"] = make_noise(hidden, 2 * hidden)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = make_noise(hidden)

    for layer in range(text["num_hidden_layers"]):
        experts = f"{LAYERS}.{layer}.mlp.experts"
        gate, up, down = (
            np.stack(
                [tensors.pop(f"{experts}.{n}.{name}.weight") for n in range(text["num_experts"])]
            )
            for name in ("gate_proj", "up_proj", "down_proj")
        )
        tensors[f"{experts}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[f"{experts}.down_proj"] = down
    return tensors


def release_deepseek_v4(tensors, config):
    for key in ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters"):
        del config[key]
    config |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1}

    def respell(key):
        key = key.removeprefix("model.").replace("embed_tokens", "embed")
        return re.sub(r"^hc_head\.hc", "hc_head", key).replace("attn.norm", "attn.kv_norm")

    tensors = {respell(key): array for key, array in tensors.items()}
    # Paddle 3.3 reads no integers from a safetensors file.
    tensors["layers.0.ffn.gate.tid2eid"] = make_noise(*tensors["layers.0.ffn.gate.tid2eid"].shape)
    block = imitate_block(tensors, "layers.2.", "mtp.0.")
    tensors |= {key: array for key, array in block.items() if "compressor" not in key}
    tensors |= imitate_block(tensors, "hc_head", "mtp.0.hc_head")
    hidden = config["hidden_size"]
    for name in ("e_proj", "h_proj"):
        tensors[f"mtp.0.{name}.weight"] = make_noise(hidden, hidden)
    for name in ("enorm", "hnorm", "norm"):
        tensors[f"mtp.0.{name}.weight"] = make_noise(hidden)
    return tensors


RELEASE_FORMS = {
    "qwen3_vl_moe": release_qwen3_vl_moe,
    "qwen3_5_moe": release_qwen3_5_moe,
    "deepseek_v4": release_deepseek_v4,
}
