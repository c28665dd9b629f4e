# PaddleFormers' ernie_pretrain. It has the keys of ERNIEKit's ERNIE 4.5, and the same qkv_proj,
# but no model type that says what it computes.
name: ernie_pretrain
extends: ernie4_5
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
