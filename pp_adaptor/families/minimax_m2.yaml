# MiniMax-M2. Only PaddleFleet builds it. Its norms of the queries and keys span all heads, and
# every rank holds them whole.
name: minimax_m2
extends: decoder
model_types: [minimax_m2]
edits_as_in_0_2_0: true
# Its keys are those of a GLM-4.5 MoE that has neither dense blocks nor shared experts.
signature:
  [model.embedding, self_attn.qkv_proj, self_attn.q_norm, mlp.gate.e_score_correction_bias,
   "!shared_experts", "!mlp.down_proj"]

tensors:
  - match: self_attn.qkv_proj
    split: column
    heads: kv
    fused: by_kv_group
    parts: [q_proj, k_proj, v_proj]
  - {match: self_attn.o_proj, split: row}
  - {match: [self_attn.q_norm, self_attn.k_norm], split: replicated, name: create_parameter}
  - {match: mlp.up_gate_proj, split: column, fused: gate_then_up, parts: [gate_proj, up_proj]}
  - {match: mlp.down_proj, split: row}
  - {match: mlp.gate, split: replicated, float32: true, name: create_parameter}
  - {match: mlp.gate.e_score_correction_bias, split: replicated, float32: true, name: "tmp_{n}"}
  - {match: experts.*.up_gate_proj, split: replicated, fused: gate_then_up}
  - {match: experts.*.down_proj, split: replicated}
  - {match: shared_experts.up_gate_proj, split: column, fused: gate_then_up}
  - {match: shared_experts.down_proj, split: row}
  - match: [input_layernorm, post_attention_layernorm, enorm, hnorm, norm]
    split: replicated
    name: create_parameter
  - {match: eh_proj, split: column}

libraries:
  paddlefleet:
    untransposed: [mlp.gate]
    mtp_block_key: transformer_layer
    keys: {layers.*.shared_head.norm: layers.*.norm}
    # The same class builds several research models, which transformers has no form for.
    switches:
      use_gated_attn: false
      gated_attention: false
      use_vha_attention: false
      multi_latent_attention: false
      experimental_attention_variant: false
      moe_latent_size: false
      separate_mtp_headloss: false

huggingface:
  model_type: minimax_m2
  architecture: MiniMaxM2ForCausalLM
  transposed: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, mlp.gate, eh_proj]
  keys:
    model.layers: model.layers  # The first item names the root of transformers' keys.
    mlp.experts.*.gate_proj: block_sparse_moe.experts.*.w1
    mlp.experts.*.down_proj: block_sparse_moe.experts.*.w2
    mlp.experts.*.up_proj: block_sparse_moe.experts.*.w3
    mlp.shared_experts.gate_proj: block_sparse_moe.shared_experts.w1
    mlp.shared_experts.down_proj: block_sparse_moe.shared_experts.w2
    mlp.shared_experts.up_proj: block_sparse_moe.shared_experts.w3
    mlp.gate.e_score_correction_bias: block_sparse_moe.e_score_correction_bias
    mlp.gate: block_sparse_moe.gate
  remote_code: true
  config:
    - {key: n_routed_experts, transformers_key: num_local_experts, width_of: mlp.gate}
    - {key: num_local_experts, width_of: mlp.gate}
    - {key: moe_intermediate_size, transformers_key: intermediate_size, rows_of: experts.*.down_proj}
    - {key: intermediate_size, rows_of: experts.*.down_proj}
    - {key: num_nextn_predict_layers, count_of_blocks_with: eh_proj}
