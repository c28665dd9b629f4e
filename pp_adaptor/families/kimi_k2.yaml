# Kimi K2 is a DeepSeek V3 under a model type of its own. Only PaddleFleet builds it.
name: kimi_k2
extends: deepseek_v3
model_types: [kimi_k2]
signature: [self_attn.kv_a_proj_with_mqa, self_attn.kv_b_proj, up_gate_proj, model.embedding]

libraries:
  paddlefleet:
    architecture: KimiK2ForCausalLM
    fused: [up_gate_proj]
    untransposed: [mlp.gate]
    tensors:
      - {match: mlp.up_gate_proj, split: column, fused: gate_then_up, parts: [gate_proj, up_proj]}
      - {match: experts.*.up_gate_proj, split: replicated, fused: gate_then_up}
      - {match: shared_experts.up_gate_proj, split: column, fused: gate_then_up}

huggingface:
  model_type: kimi_k2
  architecture: DeepseekV3ForCausalLM
  transposed:
    [q_proj, q_a_proj, q_b_proj, kv_a_proj_with_mqa, kv_b_proj, o_proj,
     gate_proj, up_proj, down_proj, mlp.gate, eh_proj]
  ignored: [rotary_emb.inv_freq]
  remote_code: true
  config:
    - {key: num_nextn_predict_layers, count_of_blocks_with: eh_proj}
