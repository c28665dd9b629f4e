"""Tiny models of the families that PaddleFormers builds, as transformers' configs."""

# No two axes of a tensor are equal, so that a missed transpose cannot pass for a right one.
SIZES = dict(
    vocab_size=96,
    hidden_size=40,
    intermediate_size=56,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=8,
    max_position_embeddings=64,
    rope_theta=5000.0,
    rms_norm_eps=1e-5,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    tie_word_embeddings=False,
)
# Every axis is 96 long, so that no shape can show which way round a tensor is.
SQUARE = dict(
    vocab_size=96,
    hidden_size=96,
    intermediate_size=96,
    moe_intermediate_size=96,
    num_key_value_heads=8,
    head_dim=12,
)
NO_HEAD_DIM = dict(hidden_size=64, head_dim=None)

# More than ten experts, since 10 sorts before 2 as text.
EXPERTS = dict(moe_intermediate_size=12, num_experts_per_tok=2, norm_topk_prob=True)
QWEN_EXPERTS = dict(EXPERTS, num_experts=12)
ROUTED = dict(
    EXPERTS,
    n_routed_experts=12,
    n_shared_experts=2,
    first_k_dense_replace=1,
    n_group=1,
    topk_group=1,
    routed_scaling_factor=1.5,
    topk_method="noaux_tc",
    scoring_func="sigmoid",
)
LATENT = dict(
    ROUTED,
    num_key_value_heads=8,
    head_dim=None,
    kv_lora_rank=16,
    q_lora_rank=28,
    qk_rope_head_dim=4,
    qk_nope_head_dim=8,
    v_head_dim=6,
    rope_scaling=dict(
        type="yarn",
        factor=2.0,
        original_max_position_embeddings=32,
        mscale=1.0,
        mscale_all_dim=1.0,
        beta_fast=32.0,
        beta_slow=1.0,
    ),
)
INDEXED = dict(LATENT, index_n_heads=3, index_head_dim=10, index_topk=4)
MULTIMODAL_ROPE = dict(rope_scaling=dict(rope_type="default", mrope_section=[1, 1, 2]))

CONFIGS = {
    "llama": NO_HEAD_DIM,
    "qwen2": {},
    "qwen3": {},
    "qwen2_moe": dict(QWEN_EXPERTS, shared_expert_intermediate_size=24),
    "qwen3_moe": QWEN_EXPERTS,
    "qwen3_next": dict(
        QWEN_EXPERTS,
        shared_expert_intermediate_size=24,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    "glm4_moe": dict(ROUTED, use_qk_norm=True, attention_bias=True),
    "deepseek_v3": LATENT,
    "kimi_k2": LATENT,
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": INDEXED,
    "gpt_oss": dict(
        max_position_embeddings=32 * 4096,  # as its rope scaling has it
        num_local_experts=12,
        num_experts_per_tok=2,
        layer_types=["sliding_attention", "full_attention"],
    ),
    "gemma3_text": dict(
        tie_word_embeddings=True,
        layer_types=["sliding_attention", "full_attention"],
        rope_local_base_freq=SIZES["rope_theta"],
    ),
    "phi3": NO_HEAD_DIM,
    "ernie4_5": {},
    "ernie4_5_moe": dict(
        NO_HEAD_DIM,
        moe_num_experts=12,
        moe_k=2,
        moe_intermediate_size=12,
        moe_num_shared_experts=2,
        moe_layer_start_index=1,
        moe_layer_end_index=1,
    ),
    "qwen2_5_vl": dict(
        NO_HEAD_DIM | MULTIMODAL_ROPE,
        # The tower has more keys than the language model, as in the published models.
        vision_config=dict(
            depth=3,
            hidden_size=16,
            intermediate_size=24,
            num_heads=2,
            out_hidden_size=64,
            fullatt_block_indexes=[0],
        ),
    ),
    "paddleocr_vl": dict(
        MULTIMODAL_ROPE,
        vision_config=dict(
            num_hidden_layers=3,
            hidden_size=16,
            intermediate_size=24,
            num_attention_heads=2,
            image_size=28,
        ),
    ),
}
VARIANTS = {
    "tied": dict(tie_word_embeddings=True),
    "biased": dict(attention_bias=True),
    "square": SQUARE,
    "busy": dict(num_experts_per_tok=12),  # An expert that no token has reached has no slots.
    "predicting": dict(num_nextn_predict_layers=1, num_empty_layers_add_in_head=2),
    "deep": dict(num_hidden_layers=4),
    "local_rope": dict(rope_local_base_freq=300.0),
    "stacked": dict(fd_fallback=True, moe_expert_fusion=True),
}


def config_of(model):
    """Returns the config of a model type and any variants, such as "qwen3 tied biased"."""
    model_type, *variants = model.split()
    config = SIZES | CONFIGS[model_type] | {"model_type": model_type}
    for variant in variants:
        config |= VARIANTS[variant]
    return {key: value for key, value in config.items() if key != "head_dim" or value}
