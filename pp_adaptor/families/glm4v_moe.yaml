# GLM-4.5V: the language model of GLM-4.5 MoE behind a vision tower, which every rank holds whole.
name: glm4v_moe
extends: decoder
model_types: [glm4v_moe]
edits_as_in_0_2_0: true
signature: [visual.post_conv_layernorm, mlp.gate.e_score_correction_bias]

tensors:
  - {match: embeddings.position_embedding, split: replicated, name: embedding}
  - {match: patch_embed.proj, split: replicated, name: conv3d}
  - {match: [blocks.*.norm1, blocks.*.norm2], split: replicated, name: create_parameter}
  - {match: [blocks.*.attn.qkv, blocks.*.attn.proj], split: replicated}
  - match: [blocks.*.mlp.gate_proj, blocks.*.mlp.up_proj, blocks.*.mlp.down_proj]
    split: replicated
    never_fused: true
  - {match: merger.proj, split: replicated}
  - {match: merger.post_projection_norm, split: replicated, name: layer_norm}
  - {match: [merger.gate_proj, merger.up_proj, merger.down_proj], split: replicated, never_fused: true}
  - {match: visual.post_conv_layernorm, split: replicated, name: create_parameter}
  - {match: visual.downsample, split: replicated, name: conv2d}
  - {match: visual.post_layernorm, split: replicated, name: create_parameter}
  - match: self_attn.qkv_proj
    split: column
    heads: kv
    fused: by_kv_group
    parts: [q_proj, k_proj, v_proj]
  - {match: self_attn.o_proj, split: row}
  - {match: mlp.up_gate_proj, split: column, fused: gate_then_up, parts: [gate_proj, up_proj]}
  - {match: mlp.down_proj, split: row}
  - {match: experts.*.up_gate_proj, split: column, fused: gate_then_up}
  - {match: experts.*.down_proj, split: row}
  - {match: mlp.gate, split: replicated, float32: true, name: create_parameter}
  - {match: mlp.gate.e_score_correction_bias, split: replicated, float32: true, name: "tmp_{n}"}
  - {match: shared_experts.up_gate_proj, split: column, fused: gate_then_up}
  - {match: shared_experts.down_proj, split: row}
  - match: [input_layernorm, post_attention_layernorm, enorm, hnorm, norm]
    split: replicated
    name: create_parameter
  - {match: eh_proj, split: replicated}
  - {match: shared_head.head, split: vocab}

pipeline:
  - {model: model.visual, entry: visual}
  - {model: model.language_model.embed_tokens, entry: embed_tokens}
  - {model: model.language_model.layers, blocks: true}
  - {model: model.language_model.norm}
  - {model: lm_head, entry: lm_head}
tied: {table: model.language_model.embed_tokens.weight}

libraries:
  paddleformers:
    fused: [qkv_proj, up_gate_proj]
    has_no_pipe_class: true
    saves_transposed:
      [q_proj, k_proj, v_proj, qkv_proj, o_proj, gate_proj, up_proj, down_proj,
       attn.qkv, attn.proj, merger.proj]

huggingface:
  model_type: glm4v_moe
  architecture: Glm4vMoeForConditionalGeneration
  transposed:
    [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, eh_proj,
     attn.qkv, attn.proj, merger.proj]
  config:
    - {key: num_nextn_predict_layers, count_of_blocks_with: eh_proj}
  hard_coded: {mlp_bias: false}
