# PaddleFormers' ernie_pretrain. It has the keys of ERNIEKit's ERNIE 4.5, and the same qkv_proj,
# but the model type of the old encoder.
name: ernie_pretrain
extends: ernie4_5
model_types: [ernie]
signature: [ernie.layers, self_attn.qkv_proj, mlp.up_gate_proj | experts.*.up_gate_proj]
root: ernie

tensors:
  - match: self_attn.qkv_proj
    split: column
    heads: kv
    fused: q_then_k_then_v
    ungrouped: by_head
    parts: [q_proj, k_proj, v_proj]
  - {match: lm_head, split: column, vocabulary: true}

pipeline:
  - {model: ernie.embed_tokens, entry: embed_tokens}
  - {model: ernie.layers, blocks: true}
  - {model: ernie.norm}
  - {model: lm_head, entry: lm_head}

pipe_class:
  method: "layer:ErnieDecoderLayer|EmptyLayer|MTPLayer"
  block_class: ErnieDecoderLayerPipe
  mtp_class: MTPLayer
  after_blocks: [mtp, empty, norm]
  mtp_takes_empty_places: true
  uniform_unless_pp_divides: [blocks]
  trailing_empty_layers_key: num_empty_layers_add_in_tail

tied: {table: ernie.embed_tokens.weight}

export_only:
  model_type: ernie4_5_moe
  architecture: Ernie4_5_MoeForCausalLM
  keys: {ernie: model}
  transposed:
    [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, mlp.gate, mtp_linear_proj.*]
  required: [mlp.experts]
  refused: [lm_head.bias, experts.*.down_proj.bias, mlp.experts.up_gate_proj, mlp.experts.down_proj]
  # The job has this bias only under moe_use_aux_free, and transformers always has it.
  router_bias: {mlp.gate.weight: mlp.moe_statics.e_score_correction_bias}
  rope_halves: {setting: rope_reorder, sublayers: [self_attn.q_proj, self_attn.k_proj]}
  config:
    - {key: rms_norm_eps, default: 1e-6, transformers_default: 1e-5}
    - {key: rope_theta, default: 10000.0, transformers_default: 500000.0}
    - {key: max_position_embeddings, default: 32768, transformers_default: 131072}
    - {key: head_dim, cannot_be_null: true}
    - {key: use_bias, default: false}
    - {key: moe_num_experts, width_of: mlp.gate}
    - {key: moe_intermediate_size, rows_of: experts.*.down_proj}
    - {key: moe_k, default: 2, transformers_default: 6}
    - {key: moe_num_shared_experts, default: 0, transformers_default: 2}
    - {key: moe_layer_start_index, default: 0, transformers_default: 1}
    - {key: moe_layer_end_index, default: -1}
    - {key: moe_layer_interval, default: 2, transformers_default: 1}
    - {key: num_nextn_predict_layers, default: 0}
  # transformers takes num_experts_per_tok for moe_k, and a saved config has both.
  unread_settings: [num_experts_per_tok, hidden_act, rope_scaling, moe_use_aux_free]
  fixed_in_transformers:
    rope_reorder: false
    rope_3d: false
    compression_ratio: 1.0
    scoring_func: softmax
    moe_gate_act: softmax
    moe_group_experts: false
    moe_norm_gate_logits: true
    use_rmsnorm: true
  other_defaults: {rope_reorder: true}
