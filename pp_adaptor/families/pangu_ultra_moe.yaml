# Per-rank inference weights of openPangu-Ultra-MoE. The source is a Hugging Face folder,
# so linear weights are [out, in]. Sizes are named by their keys in config.json.
name: pangu_ultra_moe
model_types: [pangu_ultra_moe]

tensors:
  - {match: mlp.gate, split: replicated, float32: true}
serving:
  layers: model.layers
  layer_count: num_hidden_layers
  tensors:
    - {match: [embed_tokens.weight], cut: rows, by: embed}
    - {match: [lm_head.weight], cut: rows, by: embed}
    - match:
        - model.norm.weight
        - input_layernorm.weight
        - post_attention_layernorm.weight
        - pre_mlp_layernorm.weight
        - post_mlp_layernorm.weight
        - q_a_proj.weight
        - q_a_layernorm.weight
        - kv_a_proj_with_mqa.weight
        - kv_a_layernorm.weight
        - mlp.gate.weight
    - {match: [q_b_proj.weight, q_proj.weight], cut: rows, by: attn, heads: num_attention_heads}
    - {match: [o_proj.weight], cut: columns, by: attn, heads: num_attention_heads}
    - match: [kv_b_proj.weight]
      into: kv_b_proj_w_k
      cut: heads
      by: attn
      heads: num_attention_heads
      head_parts: [attention_qk_dim, attention_v_dim]
      part: 0
    - match: [kv_b_proj.weight]
      into: kv_b_proj_w_v
      cut: heads
      by: attn
      heads: num_attention_heads
      head_parts: [attention_qk_dim, attention_v_dim]
      part: 1
      transpose: true
    - match: [mlp.gate_proj.weight, mlp.up_proj.weight]
      into: mlp.merge_up_gate_proj.weight
      cut: rows
      by: moe
    - match: [shared_experts.gate_proj.weight, shared_experts.up_proj.weight]
      into: shared_experts.merge_up_gate_proj.weight
      cut: rows
      by: moe
    - {match: [mlp.down_proj.weight, shared_experts.down_proj.weight], cut: columns, by: moe}
    - match: [experts.*.gate_proj.weight, experts.*.up_proj.weight]
      into: experts.group_w1_w3
      stack: num_routed_experts
      cut: rows
      by: moe
    - match: [experts.*.down_proj.weight]
      into: experts.group_w2
      stack: num_routed_experts
      cut: columns
      by: moe
