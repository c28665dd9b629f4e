# GLM-5 has the layers of DeepSeek V3.2, so only its model type tells it apart.
name: glm_moe_dsa
extends: deepseek_v32
model_types: [glm_moe_dsa]
signature: [self_attn.kv_a_proj_with_mqa, self_attn.kv_b_proj, indexer.wq_b]

libraries:
  paddlefleet: {architecture: GlmMoeDsaForCausalLM}

huggingface:
  model_type: glm_moe_dsa
  architecture: GlmMoeDsaForCausalLM
  transposed:
    [q_a_proj, q_b_proj, kv_a_proj_with_mqa, kv_b_proj, o_proj, wq_b, wk, weights_proj,
     gate_proj, up_proj, down_proj, mlp.gate, eh_proj]
  config:
    - {key: num_nextn_predict_layers, count_of_blocks_with: eh_proj}
