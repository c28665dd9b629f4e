# GLM-4.5 MoE. Its router is [experts, hidden] in every library.
name: glm4_moe
extends: decoder
model_types: [glm4_moe]
signature: [self_attn.qkv_proj | self_attn.k_proj, mlp.gate.e_score_correction_bias]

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
  - {match: experts.*.up_gate_proj, split: column, fused: gate_then_up}
  - {match: experts.*.down_proj, split: row}
  - {match: mlp.gate, split: replicated, float32: true, name: create_parameter}
  - {match: mlp.gate.e_score_correction_bias, split: replicated, float32: true, name: "tmp_{n}"}
  - {match: shared_experts.up_gate_proj, split: column, fused: gate_then_up}
  - {match: shared_experts.down_proj, split: row}
  - match: [input_layernorm, post_attention_layernorm, enorm, hnorm, norm]
    split: replicated
    name: create_parameter
  - {match: eh_proj, split: replicated}
  - {match: shared_head.head, split: vocab}

libraries:
  paddleformers:
    block_class: Glm4MoeDecoderLayerPipe
    seg_method: "layer:Glm4MoeDecoderLayer"
    fused: [qkv_proj, up_gate_proj]
    defaults: {partial_rotary_factor: 0.5}
    saves_transposed: &transposed [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
  paddlefleet:
    keys: {layers.*.shared_head.norm: layers.*.norm}
    mtp_block_key: transformer_layer
    saves_transposed: *transposed
    tensors:
      - {match: experts.*.up_gate_proj, split: replicated, fused: gate_then_up}
      - {match: experts.*.down_proj, split: replicated}

huggingface:
  model_type: glm4_moe
  architecture: Glm4MoeForCausalLM
  transposed: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, eh_proj]
  config:
    - {key: num_nextn_predict_layers, count_of_blocks_with: eh_proj}
  hard_coded: {mlp_bias: false}
