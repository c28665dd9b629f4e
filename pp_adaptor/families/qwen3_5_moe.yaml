# Qwen3.5 with experts. They are stacked, except in the block for multi-token prediction.
name: qwen3_5_moe
extends: qwen3_5
model_types: [qwen3_5_moe]
signature: [self_attn.in_proj, self_attn.A_log, language_model.layers.*.mlp.gate]

tensors:
  - {match: mlp.gate, split: replicated, float32: true}
  - {match: [experts.gate_up_proj, experts.down_proj], split: replicated, name: ""}
  - {match: experts.*.up_gate_proj, split: replicated, fused: gate_then_up}
  - {match: experts.*.down_proj, split: replicated}
  - {match: shared_expert.up_gate_proj, split: column, fused: gate_then_up}
  - {match: shared_expert.down_proj, split: row}
  - {match: shared_expert_gate.weight, split: replicated}

libraries:
  paddlefleet:
    untransposed: [mlp.gate]
    switches: {moe_expert_fusion: true}
    keys:
      experts.gate_up_proj: grouped_gemm_experts.weight1
      experts.down_proj: grouped_gemm_experts.weight2
      shared_expert: shared_experts
      shared_expert_gate.weight: shared_experts.gate_weight

huggingface:
  model_type: qwen3_5_moe
  architecture: Qwen3_5MoeForConditionalGeneration
  transposed:
    [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, eh_proj,
     in_proj_qkv, in_proj_z, in_proj_b, in_proj_a, out_proj, mlp.gate, shared_expert_gate,
     attn.qkv, attn.proj, linear_fc1, linear_fc2]
  stacks: out_by_in
  mtp_blocks: mtp.layers
  keys:
    model.visual: model.visual  # The first item names the root of transformers' keys.
    mtp.layers.0.eh_proj: mtp.fc
    mtp.layers.0.enorm: mtp.pre_fc_norm_embedding
    mtp.layers.0.hnorm: mtp.pre_fc_norm_hidden
    mtp.layers.0.norm: mtp.norm
  config:
    - {key: mtp_num_hidden_layers, count_of_blocks_with: eh_proj}
