"""PaddleFormers' pre-training model of ERNIE, with NumPy in place of its two GPU kernels."""

import importlib
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddleformers
from token_ids import TOKEN_IDS

PACKAGE = "paddleformers.cli.train.ernie_pretrain"
SETTINGS = dict(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=3,
    num_attention_heads=4,
    max_position_embeddings=64,
    seqlen=TOKEN_IDS.shape[1],
    fuse_rms_norm=False,
    use_flash_attn=False,
    moe_num_experts=4,
    moe_intermediate_size=12,
    moe_capacity=[8, 8, 8],  # No token is dropped.
    moe_gate="top2_fused",
    moe_group="dummy",
    router_aux_loss_coef=0.0,
    offline_quant_expert_weight=False,
)


def import_model_module(name):
    """Imports a module of the models without the command line above it, which needs GPUs."""
    sys.modules.setdefault("paddle.incubate.fp8", mock.MagicMock())
    sys.modules.setdefault("deep_gemm", mock.MagicMock())
    for package_name in ("paddleformers.cli", "paddleformers.cli.train", PACKAGE):
        package = types.ModuleType(package_name)
        package.__path__ = [str(Path(paddleformers.__path__[0], *package_name.split(".")[1:]))]
        sys.modules.setdefault(package_name, package)
    return importlib.import_module(f"{PACKAGE}.models.{name}")


def dispatch(tokens, probabilities, corr_bias, k, capacity, use_pad):
    """Gives each token to its k best experts, and returns what moe_gate_dispatch does."""
    probabilities = probabilities.numpy()
    ranking = probabilities if corr_bias is None else probabilities + corr_bias.numpy()
    chosen = np.argsort(-ranking, axis=-1)[:, :k]
    token_count, expert_count = probabilities.shape
    inputs = np.zeros((expert_count, capacity, tokens.shape[-1]), "float32")
    loads = np.zeros(expert_count, "int64")
    places = np.zeros((k, token_count), "int32")
    for (token, choice), expert in np.ndenumerate(chosen):
        inputs[expert, loads[expert]] = tokens[token].numpy()
        places[choice, token] = expert * capacity + loads[expert]
        loads[expert] += 1
    weights = np.take_along_axis(probabilities, chosen, axis=1)
    return *map(paddle.to_tensor, (inputs, weights, places, loads.cumsum())), None


def combine(outputs, weights, places):
    outputs_by_token = paddle.gather(outputs, places.reshape([-1])).reshape([*places.shape, -1])
    return (outputs_by_token * weights.unsqueeze(-1)).sum(1)


def save_model(folder, settings):
    """Saves a random model in the folder, and its logits beside that."""
    moe_layer = import_model_module("moe.moe_layer")
    modeling = import_model_module("ernie.modeling_moe")
    config = modeling.ErnieMoEConfig(**SETTINGS, **settings)
    config.tensor_model_parallel_size = 1
    moe_layer.moe_gate_dispatch = dispatch
    moe_layer.combining_fused = combine
    moe_layer.MOELayer.config = config  # Without ep, the layer reads this before it has set it.

    model = modeling.ErnieMoEForCausalLM(config)
    rng = np.random.default_rng(0)
    for key, parameter in model.named_parameters():
        centre = 1.0 if "norm" in key else 0.0
        parameter.set_value(rng.normal(centre, 0.15, parameter.shape).astype("float32"))
    folder.mkdir()
    paddle.save(model.state_dict(), str(folder / "model_state.pdparams"))
    model.config.save_pretrained(str(folder))
    model.eval()
    with paddle.no_grad():
        hidden = model.ernie(paddle.to_tensor(TOKEN_IDS), return_dict=True).last_hidden_state
        np.save(f"{folder}.npy", model.lm_head(hidden).numpy())
