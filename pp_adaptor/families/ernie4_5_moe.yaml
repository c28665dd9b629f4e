# ERNIE 4.5 with experts.
name: ernie4_5_moe
extends: ernie4_5
model_types: [ernie4_5_moe]
signature: [self_attn.qkv_proj, mlp.moe_statics]

libraries:
  paddleformers: &every_expert
    assumed_with_mp: every mp rank builds every expert, as with moe_group dummy
    run_workarounds: [routing_without_kernels]
  erniekit: *every_expert

huggingface:
  model_type: ernie4_5_moe
  architecture: Ernie4_5_MoeForCausalLM
  transposed:
    [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, mlp.gate, mtp_linear_proj.*]
  fuse_on_import: true
  # This serves a pre-training save for which --family names this family.
  rope_halves: {setting: rope_reorder, model_type: ernie, sublayers: [q_proj, k_proj]}
  config:
    - {key: rms_norm_eps, default: 1e-6, transformers_default: 1e-5}
    - {key: rope_theta, default: 10000.0, transformers_default: 500000.0}
    - {key: max_position_embeddings, default: 32768, transformers_default: 131072}
    - {key: hidden_act, default: silu}
    - {key: head_dim}
    - {key: use_bias, default: false}
    - {key: mlp_bias, transformers_key: use_bias, default: false}
    - {key: moe_num_experts, default: 16, transformers_default: 64}
    - {key: moe_k, default: 2, transformers_default: 6}
    - {key: moe_intermediate_size}
    - {key: moe_num_shared_experts}
    - {key: moe_layer_start_index}
    - {key: moe_layer_end_index}
    - {key: moe_layer_interval}
    - {key: moe_norm_min}
    - {key: num_nextn_predict_layers, default: 1, transformers_default: 0}
  hard_coded: {scoring_func: softmax, moe_group_experts: false, moe_use_aux_free: true}
