# DeepSeek V3. It has V2's layers, and a bias beside each router.
name: deepseek_v3
extends: deepseek_v2
model_types: [deepseek_v3]
signature: [self_attn.kv_a_proj_with_mqa, self_attn.kv_b_proj, mlp.gate.e_score_correction_bias]

tensors:
  - {match: shared_head.head, split: vocab}

libraries:
  paddleformers:
    defaults: {routed_scaling_factor: 1.0, norm_topk_prob: false, max_position_embeddings: 2048}
    tensors:
      - {match: mlp.gate.e_score_correction_bias, split: replicated, float32: true, name: "tmp_{n}"}
    saves_turned:
      [q_a_proj, q_b_proj, kv_a_proj_with_mqa, kv_b_proj, o_proj,
       gate_proj, up_proj, down_proj, mlp.gate, eh_proj]
  paddlenlp:
    architecture: DeepseekV3ForCausalLM

huggingface:
  model_type: deepseek_v3
  architecture: DeepseekV3ForCausalLM
  transposed:
    [q_proj, q_a_proj, q_b_proj, kv_a_proj_with_mqa, kv_b_proj, o_proj,
     gate_proj, up_proj, down_proj, mlp.gate, eh_proj]
  ignored: [rotary_emb.inv_freq]
  config:
    - {key: routed_scaling_factor, default: 2.5}
    - {key: norm_topk_prob, default: true}
    - {key: max_position_embeddings, default: 4096}
    - {key: num_nextn_predict_layers, blocks_with: eh_proj}
