# DeepSeek V4. Only PaddleFleet builds it, and this file has that library's names for the sublayers.
# The model is published under DeepSeek's own.
name: deepseek_v4
extends: decoder
model_types: [deepseek_v4]
edits_as_in_0_2_0: true
signature: [self_attn.linear_o_group_proj, self_attention_hyper_connection]

tensors:
  - match: [self_attention_hyper_connection.*, mlp_hyper_connection.*]
    split: replicated
    half: true
    name: &unnamed ""
  - {match: [self_attn.linear_q_down_proj, self_attn.linear_kv_proj], split: replicated}
  - {match: self_attn.linear_q_up_proj, split: column, heads: query}
  - {match: [self_attn.q_layernorm, self_attn.kv_layernorm], split: replicated, name: *unnamed}
  - {match: [core_attention.attn_sink, compressor.ape], split: replicated, float32: true, name: *unnamed}
  - {match: [compressor.linear_wkv, compressor.linear_wgate], split: replicated}
  - {match: [indexer.linear_wq_b, indexer.linear_weights_proj], split: replicated}
  - {match: self_attn.linear_o_group_proj, split: replicated, name: *unnamed}
  - {match: self_attn.o_b_proj, split: row}
  - {match: [mlp.gate, mlp.gate.e_score_correction_bias], split: replicated, float32: true, name: *unnamed}
  - {match: mlp.gate.tid2eid, split: replicated, name: *unnamed}
  - match: experts.*.up_gate_proj
    split: replicated
    fused: gate_then_up
    parts: [gate_proj, up_proj]
  - {match: experts.*.down_proj, split: replicated}
  - {match: shared_experts.up_gate_proj, split: column, fused: gate_then_up}
  - {match: shared_experts.down_proj, split: row}
  - match: [input_layernorm, post_attention_layernorm, enorm, hnorm, norm]
    split: replicated
    name: *unnamed
  - {match: [e_proj, h_proj], split: replicated}
  - {match: [hc_head_fn, hc_head_base, hc_head_scale], split: replicated, half: true, name: *unnamed}

pipeline:
  - {model: model.embed_tokens, entry: embed_tokens}
  - {model: model.layers, blocks: true}
  - {model: model.mhc_contract}
  - {model: model.norm}
  - {model: lm_head, entry: lm_head}

libraries:
  paddlefleet:
    untransposed: [mlp.gate]
    mtp_block_key: transformer_layer
    keys: {self_attn.o_b_proj: self_attn.o_proj}  # It takes the groups' outputs, not the heads'.
    cannot_split: its attention takes every rank to have all the heads
    rearranged:
      - plain: self_attention_hyper_connection.alpha
        built:
          - self_attention_hyper_connection.alpha_pre
          - self_attention_hyper_connection.alpha_post
          - self_attention_hyper_connection.alpha_res
      - plain: mlp_hyper_connection.alpha
        built:
          - mlp_hyper_connection.alpha_pre
          - mlp_hyper_connection.alpha_post
          - mlp_hyper_connection.alpha_res

huggingface:
  model_type: deepseek_v4
  architecture: DeepseekV4ForCausalLM
  transposed:
    [linear_q_down_proj, linear_q_up_proj, linear_kv_proj, o_b_proj, linear_wkv, linear_wgate,
     linear_wq_b, linear_weights_proj, gate_proj, up_proj, down_proj, mlp.gate.weight,
     mapping_proj, hc_head_fn, e_proj, h_proj]
  omits_root: true
  mtp_blocks: model.mtp
  aliases:  # transformers itself saves these.
    attn.norm: attn.kv_norm
    hc_head.hc_fn: hc_head_fn
    hc_head.hc_base: hc_head_base
    hc_head.hc_scale: hc_head_scale
  keys:
    model.embed_tokens: model.embed
    lm_head: head
    model.mhc_contract.hc_head_fn: model.hc_head_fn
    model.mhc_contract.hc_head_base: model.hc_head_base
    model.mhc_contract.hc_head_scale: model.hc_head_scale
    input_layernorm: attn_norm
    post_attention_layernorm: ffn_norm
    self_attention_hyper_connection.mapping_proj.weight: hc_attn_fn
    self_attention_hyper_connection.bias: hc_attn_base
    self_attention_hyper_connection.alpha: hc_attn_scale
    mlp_hyper_connection.mapping_proj.weight: hc_ffn_fn
    mlp_hyper_connection.bias: hc_ffn_base
    mlp_hyper_connection.alpha: hc_ffn_scale
    self_attn.linear_q_down_proj: attn.wq_a
    self_attn.linear_q_up_proj: attn.wq_b
    self_attn.q_layernorm: attn.q_norm
    self_attn.linear_kv_proj: attn.wkv
    self_attn.kv_layernorm: attn.kv_norm
    self_attn.linear_o_group_proj: attn.wo_a.weight
    self_attn.o_b_proj: attn.wo_b
    self_attn.core_attention.attn_sink: attn.attn_sink
    self_attn.core_attention.compressor: attn.compressor
    self_attn.core_attention.indexer: attn.indexer
    compressor.linear_wkv: compressor.wkv
    compressor.linear_wgate: compressor.wgate
    indexer.linear_wq_b: indexer.wq_b
    indexer.linear_weights_proj: indexer.weights_proj
    gate.e_score_correction_bias: gate.bias
    gate_proj: w1
    down_proj: w2
    up_proj: w3
    mlp: ffn
  rope_by_layer: {main: rope_theta, compress: compress_rope_theta}
  layer_settings:
    - {key: compress_ratios, types: layer_types, values_in: compress_rates}
    - {key: num_hash_layers, types: mlp_layer_types, count_of: hash_moe}
  config:
    - {key: num_nextn_predict_layers, count_of_blocks_with: enorm}
