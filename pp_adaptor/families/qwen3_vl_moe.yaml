# Qwen3-VL with experts. Every library stacks them, and no tensor rank splits them.
name: qwen3_vl_moe
extends: qwen3_vl
model_types: [qwen3_vl_moe]
signature: [deepstack_merger_list, language_model.layers.*.mlp.gate]

tensors:
  - {match: mlp.gate, split: replicated, name: ""}
  - {match: [experts.gate_up_proj, experts.down_proj], split: replicated, name: ""}

libraries:
  paddleformers:
    needs_nested_rope: true
    saves_transposed: [o_proj, attn.qkv, attn.proj, linear_fc1, linear_fc2, mlp.gate]
  paddlefleet:
    untransposed: [mlp.gate]
    switches: {moe_expert_fusion: true}
    keys:
      experts.gate_up_proj: grouped_gemm_experts.weight1
      experts.down_proj: grouped_gemm_experts.weight2
    tensors:
      - {match: mlp.gate, split: replicated, float32: true}
    saves_transposed: [o_proj, linear_fc1, linear_fc2, mlp.gate]

huggingface:
  model_type: qwen3_vl_moe
  architecture: Qwen3VLMoeForConditionalGeneration
  transposed:
    [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, mlp.gate,
     attn.qkv, attn.proj, linear_fc1, linear_fc2]
  stacks: in_by_out
  config:
    - {key: num_experts, width_of: mlp.gate}  # transformers may save it under another key.
  hard_coded: {mlp_bias: false}
