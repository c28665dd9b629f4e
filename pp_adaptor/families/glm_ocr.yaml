# GLM-OCR. PaddleFormers builds it from plain layers, so every rank holds all of it.
name: glm_ocr
extends: decoder
model_types: [glm_ocr]
edits_as_in_0_2_0: true
signature: [visual.blocks.*.attn.q_norm, post_self_attn_layernorm]

tensors:
  - {match: patch_embed.proj, split: replicated, name: conv3d}
  - {match: [blocks.*.norm1, blocks.*.norm2], split: replicated, name: create_parameter}
  - {match: [blocks.*.attn.qkv, blocks.*.attn.proj], split: replicated}
  - {match: [blocks.*.attn.q_norm, blocks.*.attn.k_norm], split: replicated, name: create_parameter}
  - {match: [blocks.*.mlp.gate_proj, blocks.*.mlp.up_proj, blocks.*.mlp.down_proj], split: replicated}
  - {match: merger.proj, split: replicated}
  - {match: merger.post_projection_norm, split: replicated, name: layer_norm}
  - {match: [merger.gate_proj, merger.up_proj, merger.down_proj], split: replicated}
  - {match: visual.downsample, split: replicated, name: conv2d}
  - {match: visual.post_layernorm, split: replicated, name: create_parameter}
  - {match: embed_tokens, split: replicated, vocabulary: true, name: embedding}
  - {match: [self_attn.q_proj, self_attn.k_proj, self_attn.v_proj, self_attn.o_proj], split: replicated}
  - {match: [mlp.gate_up_proj, mlp.down_proj], split: replicated}
  - match:
      [input_layernorm, post_attention_layernorm, post_self_attn_layernorm, post_mlp_layernorm,
       enorm, hnorm, norm]
    split: replicated
    name: create_parameter
  - {match: [eh_proj, shared_head.head], split: replicated}
  # It is [hidden, vocabulary], as a column layer is, and whole at every degree.
  - {match: lm_head, split: column, vocabulary: true, whole_at: 1}

pipeline:
  - {model: model.visual, entry: visual}
  - {model: model.language_model.embed_tokens, entry: embed_tokens}
  - {model: model.language_model.layers, blocks: true}
  - {model: model.language_model.norm}
  - {model: lm_head, entry: lm_head}

libraries:
  paddleformers:
    has_no_pipe_class: true
    names: {lm_head: linear}
    fixed_settings: {tie_word_embeddings: false}
    needs_nested_rope: true
    portable_values: {rms_norm_eps: [1e-6]}  # The norms of its blocks always use this.
    saves_transposed:
      [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, gate_up_proj, down_proj,
       attn.qkv, attn.proj, merger.proj, lm_head]

huggingface:
  model_type: glm_ocr
  architecture: GlmOcrForConditionalGeneration
  transposed:
    [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, gate_up_proj, down_proj, eh_proj,
     attn.qkv, attn.proj, merger.proj]
  config:
    - {key: num_nextn_predict_layers, count_of_blocks_with: eh_proj}
