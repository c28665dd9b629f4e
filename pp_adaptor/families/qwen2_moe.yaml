# Qwen2-MoE of PaddleNLP.
name: qwen2_moe
model_types: [qwen2_moe]
signature: [mlp.shared_expert, mlp.shared_expert_gate]
root: qwen2_moe
architecture: Qwen2MoeForCausalLM

tensors:
  - {match: embed_tokens, split: vocab, whole_if_indivisible: true, name: embedding}
  - match: self_attn.qkv_proj
    split: column
    heads: kv
    fused: B
    parts: [q_proj, k_proj, v_proj]
    config_flag: fuse_attention_qkv
  - {match: self_attn.q_proj, split: column, heads: query}
  - {match: [self_attn.k_proj, self_attn.v_proj], split: column, heads: kv}
  - {match: self_attn.o_proj, split: row}
  - match: experts.*.gate_up_fused_proj
    split: column
    fused: C
    parts: [gate_proj, up_proj]
    config_flag: fuse_attention_ffn
  - {match: experts.*.up_gate_proj, split: column, fused: C, parts: [gate_proj, up_proj]}
  - {match: [experts.*.gate_proj, experts.*.up_proj], split: column}
  - {match: experts.*.down_proj, split: row}
  - {match: mlp.gate, split: replicated, float32: true, name: create_parameter}
  - match: [shared_expert.gate_up_fused_proj, shared_expert.up_gate_proj]
    split: column
    fused: C
  - {match: [shared_expert.gate_proj, shared_expert.up_proj], split: column}
  - {match: shared_expert.down_proj, split: row}
  - {match: shared_expert_gate, split: replicated}
  - match: [input_layernorm, post_attention_layernorm, norm]
    split: replicated
    name: create_parameter
  - match: lm_head
    split: column
    vocabulary: true
    whole_if_indivisible: true
    trainer_name: qwen2_moe_lm_head
    trainer_pipe_name: qwen2_moe_lm_head_pipe

pipeline:
  - {model: qwen2_moe.embed_tokens, entry: embed_tokens}
  - {model: qwen2_moe.layers, blocks: true}
  - {model: qwen2_moe.norm}
  - {model: lm_head, entry: lm_head}

huggingface:
  model_type: qwen2_moe
  architecture: Qwen2MoeForCausalLM
  keys: {qwen2_moe: model}
  transposed:
    [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, mlp.gate, shared_expert_gate]
  config:
    - {key: rms_norm_eps, default: 1e-6}
    - {key: rope_theta, default: 1000000.0, their_default: 10000.0}
    - {key: max_position_embeddings, default: 8192, their_default: 32768}
    - {key: hidden_act, default: silu}
    - {key: attention_dropout}
    - {key: num_experts, default: 60}
    - {key: num_experts_per_tok, default: 4}
    - {key: moe_intermediate_size, default: 1408}
    - {key: shared_expert_intermediate_size, default: 5632}
    - {key: router_aux_loss_coef}
  # PaddleNLP's router never normalises, and every layer has experts, whatever its config says.
  their_fixed:
    norm_topk_prob: false
    decoder_sparse_step: 1
    qkv_bias: true
    use_sliding_window: false
    rope_scaling: null
    tie_word_embeddings: false
