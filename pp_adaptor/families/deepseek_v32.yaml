# DeepSeek V3.2 adds an indexer to each attention, which no rank splits.
name: deepseek_v32
extends: kimi_k2
model_types: [deepseek_v32]
signature: [self_attn.kv_a_proj_with_mqa, self_attn.kv_b_proj, indexer.wq_b]

tensors:
  - {match: [indexer.wq_b, indexer.wk, indexer.weights_proj], split: replicated}
  - {match: indexer.k_norm, split: replicated, name: layer_norm}

libraries:
  paddlefleet:
    architecture: DeepseekV32ForCausalLM
    mtp_block_key: transformer_layer
    keys:
      self_attn.indexer: self_attn.core_attention.indexer
      layers.*.shared_head.norm: layers.*.norm

huggingface:
  model_type: deepseek_v32
  architecture: DeepseekV32ForCausalLM
  transposed:
    [q_a_proj, q_b_proj, kv_a_proj_with_mqa, kv_b_proj, o_proj, wq_b, wk, weights_proj,
     gate_proj, up_proj, down_proj, mlp.gate, eh_proj]
  config:
    - {key: num_nextn_predict_layers, count_of_blocks_with: eh_proj}
