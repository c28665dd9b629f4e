# ERNIE 4.5. up_gate_proj holds the gate first, despite its name.
name: ernie4_5
extends: decoder
model_types: [ernie4_5]
signature: [self_attn.qkv_proj, mlp.up_gate_proj, "!self_attn.qkv_proj.bias | self_attn.o_proj.bias"]

tensors:
  - {match: self_attn.qkv_proj, split: column, heads: kv, fused: by_kv_group, parts: [q_proj, k_proj, v_proj]}
  - {match: [self_attn.q_proj], split: column, heads: query}
  - {match: [self_attn.k_proj, self_attn.v_proj], split: column, heads: kv}
  - {match: self_attn.o_proj, split: row}
  - {match: mlp.up_gate_proj, split: column, fused: gate_then_up, parts: [gate_proj, up_proj]}
  - {match: [mlp.gate_proj, mlp.up_proj], split: column}
  - {match: mlp.down_proj, split: row}
  - {match: mlp.gate, split: replicated, float32: true, name: "moe_gate_{n}"}
  - {match: experts.*.up_gate_proj, split: replicated, fused: gate_then_up}
  - {match: [experts.*.gate_proj, experts.*.up_proj, experts.*.down_proj], split: replicated}
  - {match: shared_experts.up_gate_proj, split: column, fused: gate_then_up}
  - {match: [shared_experts.gate_proj, shared_experts.up_proj], split: column}
  - {match: shared_experts.down_proj, split: row}
  - match: moe_statics.e_score_correction_bias
    split: replicated
    float32: true
    name: "mm_layer_{layer}_corr_bias_{n}"
  - match: [input_layernorm, post_attention_layernorm, norm, mtp_hidden_norm.*, mtp_emb_norm.*]
    split: replicated
    name: create_parameter
  - {match: mtp_linear_proj.*, split: replicated}

tied: {table: model.embed_tokens.weight, by_default: true}

libraries:
  paddleformers: {imports_as_in_0_1_0: true, scaling_key: rope_parameters}
  erniekit:
    names: {lm_head: ernie4_5_lm_head}
    tensors:
      - match: self_attn.qkv_proj
        split: column
        heads: kv
        fused: q_then_k_then_v
        ungrouped: by_head
        parts: [q_proj, k_proj, v_proj]

huggingface:
  model_type: ernie4_5
  architecture: Ernie4_5ForCausalLM
  transposed: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
  fuse_on_import: true
  # This serves a pre-training save for which --family names this family.
  rope_halves: {setting: rope_reorder, model_type: ernie, sublayers: [q_proj, k_proj]}
  refused: [mlp.experts, lm_head.bias]
  config:
    - {key: rms_norm_eps, default: 1e-6, transformers_default: 1e-5}
    - {key: rope_theta, default: 10000.0, transformers_default: 500000.0}
    - {key: max_position_embeddings, default: 32768, transformers_default: 131072}
    - {key: hidden_act, default: silu}
    - {key: head_dim, default: 128}
    - {key: use_bias, default: false}
    - {key: mlp_bias, transformers_key: use_bias, default: false}
