"""Tiny configs of the vision-language models, and of those that only PaddleFleet builds."""

from tests.peers.formers_configs import QWEN_EXPERTS, ROUTED, SIZES

TEXT = {key: value for key, value in SIZES.items() if key != "rope_theta"}
QWEN_TOWER = dict(
    depth=3,
    hidden_size=24,
    intermediate_size=28,
    num_heads=4,
    out_hidden_size=40,
    patch_size=2,
    num_position_embeddings=9,
)
DEEP_TOWER = dict(QWEN_TOWER, deepstack_visual_indexes=[0, 1])
GLM_TOWER = dict(
    depth=3, hidden_size=24, intermediate_size=28, num_heads=2, patch_size=2, image_size=6
)


def rope(sections, **settings):
    parameters = dict(rope_type="default", rope_theta=5000.0, mrope_section=sections, **settings)
    return dict(rope_parameters=parameters)


HYBRID = dict(
    TEXT | rope([1, 1, 0], partial_rotary_factor=0.5),
    num_key_value_heads=2,
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=6,
    linear_value_head_dim=6,  # The statements cut the heads of keys and of values alike.
    linear_num_key_heads=2,
    linear_num_value_heads=6,
)
CONFIGS = {
    "qwen3_vl": dict(text_config=TEXT | rope([2, 1, 1]), vision_config=DEEP_TOWER),
    "qwen3_vl_moe": dict(
        text_config=TEXT | QWEN_EXPERTS | rope([2, 1, 1]), vision_config=DEEP_TOWER
    ),
    "qwen3_5": dict(text_config=HYBRID, vision_config=QWEN_TOWER),
    "qwen3_5_moe": dict(
        text_config=dict(HYBRID | QWEN_EXPERTS, shared_expert_intermediate_size=20),
        vision_config=QWEN_TOWER,
    ),
    "glm4v_moe": dict(
        text_config=dict(
            TEXT | ROUTED | rope([1, 1, 0], partial_rotary_factor=0.5),
            partial_rotary_factor=0.5,
            attention_bias=True,
        ),
        vision_config=dict(GLM_TOWER, out_hidden_size=40),
    ),
    "glm_ocr": dict(
        text_config=dict(TEXT | rope([2, 1, 1]), rms_norm_eps=1e-6),
        vision_config=dict(GLM_TOWER, out_hidden_size=40),
    ),
    "ernie4_5_moe_vl": dict(
        SIZES,
        hidden_size=64,
        moe_num_experts=[6, 6],
        moe_intermediate_size=[12, 20],
        moe_num_shared_experts=2,
        moe_layer_start_index=[1, 1],
        moe_layer_end_index=[2, 2],
        moe_layer_interval=1,
        moe_k=2,
        moe_gate="topk",
        moe_use_aux_free=True,
        moe_capacity=[6, 6, 6],
        use_rmsnorm=True,
        pixel_hidden_size=24,
        vision_config=dict(depth=3, embed_dim=24, hidden_size=24, num_heads=2, patch_size=2),
    ),
    "minimax_m2": dict(SIZES, intermediate_size=12, num_local_experts=12, num_experts_per_tok=2),
    "deepseek_v4": dict(
        {key: value for key, value in SIZES.items() if key != "intermediate_size"},
        num_hidden_layers=3,
        num_key_value_heads=1,
        head_dim=16,
        qk_rope_head_dim=4,
        q_lora_rank=12,
        o_groups=2,
        o_lora_rank=6,
        index_n_heads=3,
        index_head_dim=8,
        index_topk=4,
        hc_mult=2,
        moe_intermediate_size=12,
        n_routed_experts=12,
        num_experts_per_tok=2,
        compress_ratios=[0, 4, 128, 0],
        num_hash_layers=1,
    ),
}


def config_of(model_type):
    return CONFIGS[model_type] | {"model_type": model_type, "tie_word_embeddings": False}
