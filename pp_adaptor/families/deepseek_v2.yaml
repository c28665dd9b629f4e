# DeepSeek V2 of PaddleNLP. V3 has the same layers. Routed experts are not split.
name: deepseek_v2
model_types: [deepseek_v2, deepseek_v3]
signature: [self_attn.kv_a_proj_with_mqa, self_attn.kv_b_proj]
root: deepseek_v2
architecture: DeepseekV2ForCausalLM

tensors:
  - {match: embed_tokens, split: vocab, whole_if_indivisible: true, name: embedding}
  - {match: self_attn.q_proj, split: column, heads: query}
  - {match: self_attn.q_a_proj, split: replicated}
  - {match: self_attn.q_b_proj, split: column, heads: query}
  - {match: self_attn.q_a_layernorm, split: replicated, name: create_parameter}
  - {match: self_attn.kv_a_proj_with_mqa, split: replicated}
  - {match: self_attn.kv_b_proj, split: column, heads: query}
  - {match: self_attn.o_proj, split: row}
  - {match: self_attn.kv_a_layernorm, split: replicated, name: create_parameter}
  - {match: [mlp.gate_proj, mlp.up_proj], split: column}
  - {match: mlp.down_proj, split: row}
  - {match: [experts.*.gate_proj, experts.*.up_proj, experts.*.down_proj], split: replicated}
  - match: [mlp.gate, mlp.gate.e_score_correction_bias]
    split: replicated
    float32: true
    name: create_parameter
  - {match: [shared_experts.gate_proj, shared_experts.up_proj], split: column}
  - {match: shared_experts.down_proj, split: row}
  - match: [input_layernorm, post_attention_layernorm, enorm, hnorm, norm]
    split: replicated
    name: create_parameter
  - {match: eh_proj, split: replicated}
  - match: lm_head
    split: column
    vocabulary: true
    whole_if_indivisible: true
    trainer_name: deepseek_v2lm_head
    trainer_pipe_name: deepseek_v2lm_head_pipe

pipeline:
  - {model: deepseek_v2.embed_tokens, entry: embed_tokens}
  - {model: deepseek_v2.layers, blocks: true}
  - {model: deepseek_v2.norm}
  - {model: lm_head, entry: lm_head}
