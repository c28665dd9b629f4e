"""PaddleNLP's own models at a tiny size, with the same first weights in every layout."""

import zlib

import numpy as np
import paddle
from paddle.distributed import fleet
from paddlenlp import transformers
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.transformers.moe_gate import PretrainedMoEGate

VOCAB = 32
SEQ = 8
CLASSES = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "mixtral": "Mixtral",
    "gpt": "GPT",
}
# A row layer comes first: adapters are built pattern by pattern, not in the model's order.
LORA_TARGETS = [".*(o|out)_proj", ".*(qkv|q|v)_proj", ".*(gate_up_fused|up)_proj"]


def _build_config(job, args):
    # Every token visits every expert, so that rounding cannot flip a route and the loss with it.
    special = {
        "qwen2_moe": {
            "num_experts": job.experts,
            "num_experts_per_tok": job.experts,
            "moe_intermediate_size": 12,
            "shared_expert_intermediate_size": 20,
        },
        "mixtral": {"num_local_experts": job.experts, "num_experts_per_tok": job.experts},
        "gpt": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    }
    config = getattr(transformers, f"{CLASSES[job.model]}Config")(
        vocab_size=VOCAB,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=job.layers,
        num_attention_heads=4,
        num_key_value_heads=job.kv_heads,
        max_position_embeddings=SEQ,
        seq_length=SEQ,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        use_cache=False,
        tie_word_embeddings=job.tied or job.model == "gpt",
        tensor_parallel_degree=job.tp,
        tensor_parallel_rank=args.tensor_parallel_rank,
        tensor_parallel_output=False,  # the parallel cross entropy has no CPU kernel
        sequence_parallel=job.sequence_parallel,
        virtual_pp_degree=job.vp,
        **special.get(job.model, {}),
    )
    # LlamaConfig's constructor drops these two.
    config.fuse_attention_qkv = job.fuse_qkv
    config.fuse_attention_ffn = job.fuse_ffn
    return config


def _draw_first_value(key, parameter, seed, tp, tp_rank):
    """Returns this rank's part of a whole tensor that depends on the key and the seed alone."""
    shape = list(parameter.shape)
    axis = parameter.split_axis if tp > 1 and parameter.is_distributed else None
    if axis is not None:
        shape[axis] *= tp
    whole = np.random.default_rng([seed, zlib.crc32(key.encode())]).normal(0, 0.2, shape)
    if "norm" in key and key.endswith("weight"):
        whole += 1
    if axis is None:
        return whole
    part_count = 2 if "gate_up_fused" in key else 1
    fused = np.split(whole, part_count, axis)
    return np.concatenate([np.split(part, tp, axis)[tp_rank] for part in fused], axis)


def _name_embedding_key(model):
    if model == "gpt":
        return "gpt.embeddings.word_embeddings.weight"
    return f"{model}.embed_tokens.weight"


def build(job, args):
    name = f"{CLASSES[job.model]}ForCausalLM"
    if job.pp > 1:
        name += "Pipe"
    model = inner = getattr(transformers, name)(_build_config(job, args))
    if job.lora:
        model = LoRAModel(inner, LoRAConfig(target_modules=LORA_TARGETS, r=4, lora_alpha=8))
    for key, parameter in inner.state_dict().items():
        if not hasattr(parameter, "trainable"):
            continue
        if key == "lm_head.weight" and inner.config.tie_word_embeddings:
            key = _name_embedding_key(job.model)
        # A resumed job starts from other trainable weights, so that one left unloaded shows.
        seed = 1 if job.resume and not parameter.stop_gradient else 0
        value = _draw_first_value(key, parameter, seed, job.tp, args.tensor_parallel_rank)
        parameter.set_value(paddle.to_tensor(value.astype("float32")))
    return model


def save_deepseek(pp, folder):
    """Saves this rank's stage of five blocks and one that predicts a further token."""
    config = transformers.DeepseekV3Config(
        vocab_size=VOCAB,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=5,
        num_nextn_predict_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        q_lora_rank=8,
        kv_lora_rank=8,
        max_position_embeddings=SEQ,
    )
    if pp == 1:
        model = transformers.DeepseekV3ForCausalLM(config)
        model.save_pretrained(folder, safe_serialization=False)
        return
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = dict(dp_degree=1, mp_degree=1, pp_degree=pp)
    fleet.init(is_collective=True, strategy=strategy)
    state = transformers.DeepseekV3ForCausalLMPipe(config).state_dict()
    paddle.save(state, f"{folder}/model_state.pp{paddle.distributed.get_rank():02d}.pdparams")


def mend_moe_layers():
    """Patches Paddle for PaddleNLP's MoE layers, which were written for an older one.

    They expect cumsum to keep int32, where() to give columns, and masks to have no gradient.
    """
    cumsum = paddle.cumsum
    where = paddle.where
    route = PretrainedMoEGate.topkgating

    def route_with_constant_mask(gate, scores):
        capacity, weights, mask, *rest = route(gate, scores)
        return capacity, weights, mask.detach(), *rest

    def where_as_columns(condition, *choices, **named):
        result = where(condition, *choices, **named)
        if choices or named:
            return result
        return tuple(axis.reshape([-1, 1]) for axis in result)

    paddle.cumsum = lambda x, axis=None, dtype=None: cumsum(x, axis, dtype).astype(dtype or x.dtype)
    paddle.where = where_as_columns
    PretrainedMoEGate.topkgating = route_with_constant_mask
