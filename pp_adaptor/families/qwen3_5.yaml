# Qwen3.5. Most of its blocks have linear attention, and it has a vision tower like Qwen3-VL's.
# Only PaddleFleet builds it.
name: qwen3_5
extends: decoder
model_types: [qwen3_5]
edits_as_in_0_2_0: true
signature: [self_attn.in_proj, self_attn.A_log, language_model.layers.*.mlp.down_proj]

tensors:
  - {match: visual.patch_embed.proj, split: replicated, name: conv3d}
  - {match: visual.pos_embed, split: replicated, name: embedding}
  - {match: [visual.blocks.*.norm1, visual.blocks.*.norm2], split: replicated, name: &unnamed ""}
  - {match: visual.blocks.*.attn.qkv, split: column, head_count: vision_config.num_heads}
  - {match: visual.blocks.*.attn.proj, split: row}
  - {match: visual.blocks.*.mlp.linear_fc1, split: column}
  - {match: visual.blocks.*.mlp.linear_fc2, split: row}
  - {match: visual.merger.norm, split: replicated, name: *unnamed}
  - {match: visual.merger.linear_fc1, split: column}
  - {match: visual.merger.linear_fc2, split: row}
  # Its sections are q, k, v, the output gate, and two that have one column for each value head.
  - match: linear_attn.in_proj
    split: column
    head_count: linear_num_key_heads
    widths_from:
      - &keys linear_num_key_heads * linear_key_head_dim
      - *keys
      - &values linear_num_value_heads * linear_value_head_dim
      - *values
      - linear_num_value_heads
      - linear_num_value_heads
  - match: linear_attn.in_proj_qkv
    split: column
    widths_from: [*keys, *keys, *values]
  - {match: [linear_attn.in_proj_z, linear_attn.in_proj_b, linear_attn.in_proj_a], split: column}
  - match: linear_attn.conv1d.weight
    split: axis
    axis: 0
    widths_from: [*keys, *keys, *values]
    name: conv1d
  - match: [linear_attn.dt_bias, linear_attn.A_log]
    split: axis
    axis: 0
    float32: true
    name: *unnamed
  - {match: linear_attn.norm, split: replicated, half: true, name: *unnamed}
  - {match: linear_attn.out_proj, split: row}
  - match: self_attn.qkv_proj
    split: column
    heads: kv
    fused: gated_kv_group
    parts: [q_proj, k_proj, v_proj]
  - {match: self_attn.o_proj, split: row}
  - {match: [self_attn.q_norm, self_attn.k_norm], split: replicated, name: *unnamed}
  - {match: mlp.up_gate_proj, split: column, fused: gate_then_up, parts: [gate_proj, up_proj]}
  - {match: mlp.down_proj, split: row}
  - match: [input_layernorm, post_attention_layernorm, enorm, hnorm, norm]
    split: replicated
    name: *unnamed
  - {match: eh_proj, split: column}

pipeline:
  - {model: model.visual, entry: visual}
  - {model: model.language_model.embed_tokens, entry: embed_tokens}
  - {model: model.language_model.layers, blocks: true}
  - {model: model.language_model.norm}
  - {model: lm_head, entry: lm_head}
tied: {table: model.language_model.embed_tokens.weight}

libraries:
  paddlefleet:
    has_no_pipe_class: true
    mtp_block_key: transformer_layer
    needs_nested_rope: true
    switches: {attn_output_gate: true}
    keys:
      lm_head: model.language_model.lm_head
      language_model.embed_tokens: language_model.embedding.embed_tokens
      linear_attn.in_proj: self_attn.in_proj
      linear_attn.conv1d: self_attn.conv1d
      linear_attn.dt_bias: self_attn.dt_bias
      linear_attn.A_log: self_attn.A_log
      linear_attn.norm: self_attn.out_norm
      linear_attn.out_proj: self_attn.out_proj
      visual.blocks.*.norm1: visual.blocks.*.input_layernorm
      visual.blocks.*.norm2: visual.blocks.*.post_attention_layernorm
      visual.blocks.*.attn.qkv: visual.blocks.*.self_attn.qkv_proj
      visual.blocks.*.attn.proj: visual.blocks.*.self_attn.o_proj
      visual.blocks.*.mlp.linear_fc1: visual.blocks.*.mlp.up_gate_proj
      visual.blocks.*.mlp.linear_fc2: visual.blocks.*.mlp.down_proj
      visual.merger.linear_fc1: visual.merger.mlp.up_gate_proj
      visual.merger.linear_fc2: visual.merger.mlp.down_proj
      visual.blocks: visual.layers
      visual: vision_model
      vision_model.patch_embed.proj: vision_model.patch_embed
    rearranged:
      - {plain: visual.blocks.*.attn.qkv, grid: [1, 3, vision_config.num_heads]}
      # In transformers each query head has its gate beside it. Here a group's gates come last.
      - plain: self_attn.q_proj
        grid: [num_key_value_heads, num_attention_heads / num_key_value_heads, 2]
      - plain:
          [linear_attn.in_proj_qkv, linear_attn.in_proj_z, linear_attn.in_proj_b, linear_attn.in_proj_a]
        built: linear_attn.in_proj
        widths:
          - 2 * linear_num_key_heads * linear_key_head_dim + linear_num_value_heads * linear_value_head_dim
          - *values
          - linear_num_value_heads
          - linear_num_value_heads

huggingface:
  model_type: qwen3_5
  architecture: Qwen3_5ForConditionalGeneration
  transposed:
    [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, eh_proj,
     in_proj_qkv, in_proj_z, in_proj_b, in_proj_a, out_proj,
     attn.qkv, attn.proj, linear_fc1, linear_fc2]
  mtp_blocks: mtp.layers
  keys:
    model.visual: model.visual  # The first item names the root of transformers' keys.
    mtp.layers.0.eh_proj: mtp.fc
    mtp.layers.0.enorm: mtp.pre_fc_norm_embedding
    mtp.layers.0.hnorm: mtp.pre_fc_norm_hidden
    mtp.layers.0.norm: mtp.norm
  config:
    - {key: mtp_num_hidden_layers, count_of_blocks_with: eh_proj}
