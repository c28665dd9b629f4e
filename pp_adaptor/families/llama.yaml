# Llama of PaddleNLP and PaddleFormers, and Llama-like models whose experts are split.
name: llama
model_types: [llama]
signature: [self_attn.o_proj | self_attn.q_proj.lora_A | down_proj]
root: llama
architecture: LlamaForCausalLM

tensors:
  - {match: embed_tokens, split: vocab, whole_if_indivisible: true, name: embedding}
  - match: self_attn.qkv_proj
    split: column
    heads: kv
    fused: B
    parts: [q_proj, k_proj, v_proj]
    config_flag: fuse_attention_qkv
  - {match: self_attn.q_proj, split: column, heads: query}
  - match: [self_attn.k_proj, self_attn.v_proj]
    split: column
    heads: kv
    whole_if_indivisible: true
  - {match: self_attn.o_proj, split: row}
  - {match: rotary_emb.inv_freq, split: replicated, float32: true}
  - match: mlp.gate_up_fused_proj
    split: column
    fused: C
    parts: [gate_proj, up_proj]
    config_flag: fuse_attention_ffn
  - {match: [mlp.gate_proj, mlp.up_proj], split: column}
  - {match: mlp.down_proj, split: row}
  - {match: mlp.gate, split: replicated, float32: true}
  - {match: mlp.experts.*.gate_up_fused_proj, split: column, fused: C}
  - {match: [mlp.experts.*.gate_proj, mlp.experts.*.up_proj], split: column}
  - {match: mlp.experts.*.down_proj, split: row}
  - match: [input_layernorm, post_attention_layernorm, norm]
    split: replicated
    name: create_parameter
  - match: lm_head
    split: column
    vocabulary: true
    whole_if_indivisible: true
    trainer_name: llama_lm_head
    trainer_pipe_name: llama_lm_head_pipe

pipeline:
  - {model: llama.embed_tokens, entry: embed_tokens}
  - {model: llama.layers, blocks: true}
  - {model: llama.norm}
  - {model: lm_head, entry: lm_head}

tied: {table: llama.embed_tokens.weight}

huggingface:
  model_type: llama
  architecture: LlamaForCausalLM
  keys: {llama: model}
  transposed: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
  ignored: [rotary_emb.inv_freq]
  refused: [mlp.experts]
  config:
    - {key: rms_norm_eps, default: 1e-6}
    - {key: rope_theta, default: 10000.0}
    - {key: max_position_embeddings, default: 2048}
    - {key: rope_scaling}
    - {key: intermediate_size, rows_of: mlp.down_proj}
    - {key: bos_token_id, default: 1}
    - {key: eos_token_id, default: 2}
  their_fixed: {hidden_act: silu, attention_bias: false, mlp_bias: false}
  our_fixed: {alibi: false, use_long_sequence_strategies: false}
